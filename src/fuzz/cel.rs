//! The CEL of a `matchCondition` or a policy, which `check`, `drill` and `trace` evaluate.

use serde_json::json;

use crate::admission::CelVariables;
use crate::util::text::lossy;

/// Any text is a value or an error, and a condition that has a value has the opposite once negated.
pub fn cel(data: &[u8]) {
    let object = json!({
        "metadata": {"name": "web", "labels": {"app": "web"}},
        "spec": {"replicas": 2, "containers": [{"name": "app"}, {"name": "proxy"}]},
    });
    let request = json!({"namespace": "shop", "userInfo": {"groups": ["system:nodes"]}});
    let variables = CelVariables::new([("object", &object), ("request", &request)]);
    let expression = lossy(data);
    let value = |expression: &str| variables.evaluate(expression).ok()?.as_bool();
    // The line break ends a comment.
    if let Some(holds) = value(&expression)
        && let Some(negated) = value(&format!("!({expression}\n)"))
    {
        assert_ne!(holds, negated);
    }
}
