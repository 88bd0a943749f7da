//! Whatever `attach` and `bypass` change comes back, on a real apiserver behind a faulty relay.

mod fixture;
mod outages;
mod policies;
mod races;
mod random;
mod records;
mod steady_writes;

const MUTATING: &str = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations";

/// Each case has a webhook and a relay of its own, so they can run at once.
fn for_each<T: Sync>(cases: &[T], test: impl Fn(&T) + Sync) {
    std::thread::scope(|scope| {
        for case in cases {
            scope.spawn(|| test(case));
        }
    });
}
