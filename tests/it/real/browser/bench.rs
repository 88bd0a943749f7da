//! The page of `bench`.

use super::Browser;
use crate::bench::{CommandOutput, TestFolder};
use crate::support::webhook::{Act, Webhook, allow};

#[test]
#[ignore = "needs Chromium: run scripts/test"]
fn a_plot_that_stands_alone_is_as_wide_as_the_others() {
    let (sound, broken) = (Webhook::start(allow), Webhook::start(|_| vec![Act::Close]));
    let (folder, first, second) = (TestFolder::new(), sound.url(), broken.url());
    let bench = format!("bench {first} --compare {second} --duration 1s --html page.html");
    assert_eq!(CommandOutput::of(&mut folder.command(&bench)).code, 1);
    let browser = Browser::open(&format!("file://{}/page.html", folder.0.path().display()));

    // With no answered call, the second target has no plot of latency over time.
    let widths =
        browser.evaluate("[...document.querySelectorAll('svg')].map((svg) => svg.clientWidth)");
    assert_eq!(widths.as_array().unwrap(), &vec![widths[0].clone(); 3]);
    browser.is_legible_at_any_width_in_either_theme();
}
