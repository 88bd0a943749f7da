//! Public incidents, staged on a real apiserver. Each is given one command, which must put the true
//! cause first, give the key fact, and blame nothing false.

mod cluster;
mod deadlocks;
mod leads;
mod network;
mod objects;
mod old_tls;
mod pods;
mod probe;
mod quiet;
mod route;

use crate::support::assert_contains;
use crate::support::check::CheckRun;

impl CheckRun {
    /// `codes` are all the errors about the webhook, in order. `facts` are in the first.
    #[track_caller]
    fn assert_blames(&self, name: &str, codes: &[&str], facts: &[&str]) {
        let findings = self.report["findings"].as_array().unwrap().iter();
        let about = findings.filter(|finding| finding["webhook"] == format!("{name}.example.com"));
        let errors: Vec<_> = about
            .filter(|finding| finding["severity"] == "error")
            .collect();
        let found: Vec<_> = errors.iter().map(|finding| &finding["code"]).collect();
        assert_eq!(found, codes, "{:#}", self.report);
        let first = errors.first().map(ToString::to_string).unwrap_or_default();
        assert_contains(first, facts);
        assert!(
            errors
                .iter()
                .skip(1)
                .all(|finding| finding["caused_by"].is_string()),
            "{errors:#?}"
        );
    }

    /// The hops of the only webhook that have this status.
    fn hops(&self, status: &str) -> String {
        let hops = self.report["webhooks"][0]["hops"]
            .as_array()
            .unwrap()
            .iter();
        let with_it = hops.filter(|hop| hop["status"] == status);
        with_it
            .map(|hop| hop["hop"].as_str().unwrap())
            .collect::<Vec<_>>()
            .join(" ")
    }
}
