//! `replay`: sending captured calls to another build, and listing those that it decides
//! differently.

mod capture_index;
mod comparison;
mod connection;
mod object_diff;
mod redaction_effects;
mod result;
mod tally;
pub mod text;
mod varying;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::rc::Rc;

use anyhow::{Result, ensure};
use tokio_util::sync::CancellationToken;

use self::capture_index::CaptureIndex;
use self::connection::Unreachable;
use self::result::ReplayResult;
use self::tally::{NewAnswer, ReplayTally};
use crate::capture::{CaptureKey, CapturedCall};
use crate::load::{LoadOptions, LoadTarget, ReviewTemplate, Schedule, StopWhen, UrlOrWebhook};
use crate::output::{NotChecked, progress_bar};
use crate::record::{TextPolicy, WebhookType};
use crate::upstream::ReviewClient;
use crate::util::json_pointer::PointerPattern;
use crate::util::text::counted;

/// The most clients that are kept, since each keeps connections open.
const MAX_CLIENTS: usize = 256;

/// What to replay, where to, and how.
pub struct ReplayOptions {
    pub capture: PathBuf,
    pub target: UrlOrWebhook,
    /// Calls a second.
    pub rate: f64,
    /// The fields of the object that may differ.
    pub ignored: Vec<PointerPattern>,
    pub load: LoadOptions,
}

/// Replays a capture. `on_interrupt` starts to catch Ctrl-C, and is called once the user has
/// agreed.
pub async fn run(
    options: &ReplayOptions,
    on_interrupt: impl FnOnce() -> Result<CancellationToken>,
) -> Result<ReplayResult> {
    let capture = CaptureIndex::read(&options.capture)?;
    let target = match &options.target {
        UrlOrWebhook::Url(address, path) => options.load.at_url(address, path)?,
        UrlOrWebhook::Webhook(selector) => {
            let (cluster, webhook) = options.load.webhook(selector).await?;
            let target = options.load.at_webhook(&cluster, &webhook).await?;
            let calls = counted(capture.calls_for(&target).len(), "call");
            let load = format!(
                "{calls} at {} a second, twice if its patches vary",
                options.rate
            );
            options.load.confirm(&webhook, &load)?;
            target
        }
    };
    let interrupted = on_interrupt()?;
    let clients = ClientsByPath {
        target: &target,
        uses_captured_paths: target.webhook.is_none() && target.shown_path() == "/",
        clients: RefCell::default(),
    };
    let result = replay(&capture, &clients, options, &options.ignored, &interrupted).await?;
    if result.stopped.is_some() {
        return Ok(result);
    }
    let send = async |index| clients.send(capture.call(index)?, options).await;
    let varying = varying::values(&result, &capture, send).await?;
    let patterns = varying
        .iter()
        .filter(|pointer| !PointerPattern::any_covers(&options.ignored, pointer));
    let patterns: Vec<_> = patterns
        .filter_map(|pointer| PointerPattern::from_pointer(pointer.as_str()).ok())
        .collect();
    if patterns.is_empty() {
        return Ok(result);
    }
    let what = format!("{} in the object", counted(patterns.len(), "value"));
    let ignored = [&options.ignored[..], &patterns].concat();
    let mut result = replay(&capture, &clients, options, &ignored, &interrupted).await?;
    let reason = "the target answers the same call with another each time, as with a time or a random name; \
                  `test` names them";
    result.not_checked.push(NotChecked::new(what, reason));
    Ok(result)
}

async fn replay(
    capture: &CaptureIndex,
    clients: &ClientsByPath<'_>,
    options: &ReplayOptions,
    ignored: &[PointerPattern],
    interrupted: &CancellationToken,
) -> Result<ReplayResult> {
    let target = clients.target;
    let indexes = capture.calls_for(target);
    ensure!(
        !indexes.is_empty(),
        "the capture holds no call for {}; check the file, or give a URL",
        target.name
    );
    let keys = CaptureKey::all_for_reading(&options.capture)?;
    let is_live = target.webhook.is_some();
    let first_client = clients.for_call(&capture.call(indexes[0])?);
    connection::ensure_reachable(&first_client, target).await?;

    let send = async |position: u64| {
        clients
            .send(capture.call(indexes[position as usize])?, options)
            .await
    };
    let has_url_path = !is_live && !clients.uses_captured_paths;
    let url_path = has_url_path.then_some(target.shown_path());
    let mut tally = ReplayTally::new(ignored, &keys, target.text_policy, url_path);
    let progress = progress_bar(indexes.len() as u64);
    let stop = interrupted.child_token();
    let mut first_error = None;
    // The call is read again, so that none is held while it is in flight.
    let add = |position: u64, _, answer: Result<NewAnswer>| {
        let index = indexes[position as usize];
        match answer.and_then(|answer| Ok((capture.call(index)?, answer))) {
            Ok((call, answer)) => {
                progress.inc(1);
                tally.add(index, &call, answer)
            }
            Err(error) => {
                first_error.get_or_insert(error);
                stop.cancel();
                false
            }
        }
    };
    let schedule = Schedule {
        rate: options.rate,
        calls: indexes.len() as u64,
        max_lag: target.timeout * 10,
        largest_body: capture.longest_line,
    };
    let sent = schedule
        .send(&StopWhen::new(&stop, is_live), send, add)
        .await;

    let mut result = tally.finish();
    result.skipped = capture.count() - indexes.len();
    result.stopped = sent.stopped;
    if let Some(error) = first_error {
        // The results so far are worth printing only if it is the target that went away.
        result.stopped = Some(error.downcast::<Unreachable>()?.to_string());
        result.lost_target = true;
    }
    Ok(result)
}

/// A path, and the type of the webhook behind it.
type ClientKey = (String, Option<WebhookType>);

/// The clients of a replay: one for each path and type of webhook.
struct ClientsByPath<'a> {
    target: &'a LoadTarget,
    /// Whether each call goes to the path that it was captured on, as for a URL with no path.
    uses_captured_paths: bool,
    clients: RefCell<BTreeMap<ClientKey, Rc<ReviewClient>>>,
}

impl ClientsByPath<'_> {
    async fn send(&self, call: CapturedCall, options: &ReplayOptions) -> Result<NewAnswer> {
        let client = self.for_call(&call);
        let (body, uid) = ReviewTemplate::new(call.request, !options.load.no_dry_run)?.fresh();
        let (verdict, latency) = connection::call(&client, body, self.target).await?;
        Ok(NewAnswer {
            verdict,
            uid,
            latency,
        })
    }

    fn for_call(&self, call: &CapturedCall) -> Rc<ReviewClient> {
        let path = if self.uses_captured_paths {
            // The URL may still have a query.
            format!("{}{}", call.path, &self.target.path["/".len()..])
        } else {
            self.target.path.clone()
        };
        let mut clients = self.clients.borrow_mut();
        if clients.len() > MAX_CLIENTS {
            clients.clear();
        }
        let client = clients
            .entry((path.clone(), call.webhook_type))
            .or_insert_with(|| {
                // Answers are compared with their text, and are filtered when they are listed.
                let client = self.target.client(&path, call.webhook_type);
                Rc::new(client.with_text_policy(TextPolicy::Keep))
            });
        Rc::clone(client)
    }
}
