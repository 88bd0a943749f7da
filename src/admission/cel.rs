//! Evaluating the CEL of a `matchCondition` or a policy here, where no apiserver can be asked.
//!
//! The library lacks some of Kubernetes' functions, such as `authorizer`. An expression that needs
//! one is an error, and callers then treat its value as unknown.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::{Arc, LazyLock};

use cel::common::ast::{EntryExpr, Expr, IdedExpr, LiteralValue, MapEntryExpr, MapExpr};
use cel::{Context, Env, ExecutionError, RuntimeOptions, extensions};
use serde_json::Value;

/// The most turns of all the loops in one expression. The apiserver has a cost limit instead.
const MAX_ITERATIONS: u64 = 100_000;
/// The longest expression that is parsed, in bytes.
const LONGEST_EXPRESSION: usize = 20_000;
/// The stack that parsing is given. The library nests up to 96 deep, and unoptimised it takes about
/// 150 KB for each level.
const PARSING_STACK: usize = 32 << 20;
/// The least stack that evaluating may need at that depth. The main thread has more.
const EVALUATING_STACK: usize = 6 << 20;

/// The library's environment, with the extensions that Kubernetes has too.
static ENVIRONMENT: LazyLock<Arc<Env>> = LazyLock::new(|| {
    let mut environment = Env::stdlib();
    for extension in [
        extensions::strings,
        extensions::lists,
        extensions::sets,
        extensions::two_var_comprehensions,
    ] {
        let added = environment.add_extension(extension);
        added.expect("the library's own extensions do not conflict");
    }
    environment.set_options(RuntimeOptions::default().with_max_iterations(MAX_ITERATIONS));
    Arc::new(environment)
});

thread_local! {
    /// Each expression that has been parsed. Parsing takes far longer than evaluating.
    static PARSED: RefCell<HashMap<String, Option<Rc<IdedExpr>>>> = RefCell::default();
}

/// Why an expression has no value here.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum CelError {
    #[error("no such key: {0}")]
    NoSuchKey(String),
    #[error("it needs what only the apiserver has")]
    Unsupported,
}

/// The variables that expressions are evaluated with.
pub struct CelVariables(Context<'static, 'static>);

impl CelVariables {
    pub fn new<'v>(variables: impl IntoIterator<Item = (&'v str, &'v Value)>) -> Self {
        let mut context = Context::with_env(ENVIRONMENT.clone());
        let escape_key = |key: Arc<String>| key.replace('~', "~0").replace('/', "~1");
        let added = context.add_function("jsonpatch.escapeKey", escape_key);
        added.expect("the library has no function of that name");
        let mut all = Self(context);
        for (name, value) in variables {
            all.set(name, value);
        }
        all
    }

    pub fn set(&mut self, name: &str, value: &Value) {
        self.0.add_variable_from_value(name, to_cel(value));
    }

    pub fn evaluate(&self, expression: &str) -> Result<Value, CelError> {
        let parsed = parsed(expression).ok_or(CelError::Unsupported)?;
        let resolve = || self.0.resolve(&parsed);
        match stacker::maybe_grow(EVALUATING_STACK, PARSING_STACK, resolve) {
            Ok(value) => value.json().map_err(|_| CelError::Unsupported),
            Err(ExecutionError::NoSuchKey(key)) => Err(CelError::NoSuchKey(key.to_string())),
            Err(_) => Err(CelError::Unsupported),
        }
    }
}

/// A JSON value as the apiserver hands it to CEL. serde would make unsigned numbers of integers.
fn to_cel(value: &Value) -> cel::Value {
    match value {
        Value::Null => cel::Value::Null,
        Value::Bool(value) => (*value).into(),
        Value::Number(number) => match number.as_i64() {
            Some(integer) => integer.into(),
            None => number.as_f64().unwrap_or_default().into(),
        },
        Value::String(text) => text.clone().into(),
        Value::Array(items) => items.iter().map(to_cel).collect::<Vec<_>>().into(),
        Value::Object(members) => {
            let members = members
                .iter()
                .map(|(key, value)| (key.clone(), to_cel(value)));
            members.collect::<HashMap<_, _>>().into()
        }
    }
}

fn parsed(expression: &str) -> Option<Rc<IdedExpr>> {
    if expression.len() > LONGEST_EXPRESSION {
        return None;
    }
    let parse = || {
        let mut tree = ENVIRONMENT.compile(expression).ok()?.expression().clone();
        structs_to_maps(&mut tree);
        Some(Rc::new(tree))
    };
    let parse = || stacker::grow(PARSING_STACK, parse);
    PARSED.with_borrow_mut(|all| all.entry(expression.into()).or_insert_with(parse).clone())
}

/// Turns each `Object{…}` and `JSONPatch{…}` into a map, since their types are the apiserver's.
fn structs_to_maps(tree: &mut IdedExpr) {
    if let Expr::Struct(fields) = &mut tree.expr {
        let mut entries = std::mem::take(&mut fields.entries);
        for entry in &mut entries {
            if let EntryExpr::StructField(field) = &entry.expr {
                let key = Expr::Literal(LiteralValue::String(field.field.clone().into()));
                entry.expr = EntryExpr::MapEntry(MapEntryExpr {
                    key: IdedExpr {
                        id: entry.id,
                        expr: key,
                    },
                    value: field.value.clone(),
                    optional: field.optional,
                });
            }
        }
        tree.expr = Expr::Map(MapExpr { entries });
    }
    match &mut tree.expr {
        Expr::Call(call) => {
            let operands = call.target.as_deref_mut().into_iter().chain(&mut call.args);
            operands.for_each(structs_to_maps);
        }
        Expr::Comprehension(the_loop) => {
            structs_to_maps(&mut the_loop.iter_range);
            structs_to_maps(&mut the_loop.loop_step);
        }
        Expr::List(list) => list.elements.iter_mut().for_each(structs_to_maps),
        Expr::Select(selection) => structs_to_maps(&mut selection.operand),
        Expr::Map(map) => {
            for entry in &mut map.entries {
                if let EntryExpr::MapEntry(entry) = &mut entry.expr {
                    structs_to_maps(&mut entry.value);
                }
            }
        }
        Expr::Ident(_) | Expr::Literal(_) | Expr::Struct(_) | Expr::Unspecified => {}
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn evaluate(expression: &str) -> Result<Value, CelError> {
        let object = json!({"name": "Web-1", "replicas": 2, "items": [{"name": "a"}]});
        CelVariables::new([("object", &object), ("oldObject", &Value::Null)]).evaluate(expression)
    }

    #[test]
    fn what_conditions_commonly_use_has_its_value() {
        for expression in [
            "object.replicas + 1 == 3",
            "object.name.lowerAscii().split('-')[0] in ['web']",
            "object.?labels.?app.orValue('') == ''",
            "!has(object.labels) || object.labels.a == 'b'",
            "object.labels.a == 'b' || object.items.exists(i, i.name.matches('^a$'))",
            "oldObject == null",
        ] {
            assert_eq!(evaluate(expression), Ok(json!(true)), "{expression}");
        }
    }

    #[test]
    fn what_has_no_value_here_is_an_error_and_never_false() {
        assert_eq!(
            evaluate("object.labels.a == 'b'"),
            Err(CelError::NoSuchKey("labels".into()))
        );
        for expression in [
            "authorizer.group('').allowed()",
            "oldObject.name == 'a'",
            "1 +",
        ] {
            assert!(evaluate(expression).is_err(), "{expression}");
        }
    }

    #[test]
    fn no_depth_of_nesting_overflows_the_stack() {
        let wrappings = [
            ("(", ")"),
            ("[", "][0]"),
            ("{'a': ", "}.a"),
            ("!(!(", "))"),
            ("false ? false : ", ""),
            ("", " == true"),
            ("[1].all(x, ", ")"),
        ];
        for (before, after) in wrappings {
            let nested = |depth| {
                evaluate(&format!(
                    "{}true{}",
                    before.repeat(depth),
                    after.repeat(depth)
                ))
            };
            assert_eq!(nested(20), Ok(json!(true)), "{before}{after}");
            for depth in [31, 47, 94, 1500] {
                let value = nested(depth);
                assert!(matches!(
                    value,
                    Ok(Value::Bool(true)) | Err(CelError::Unsupported)
                ));
            }
        }
    }

    #[test]
    fn a_policys_typed_values_become_json() {
        let patch = "object.items.map(i, JSONPatch{path: '/' + jsonpatch.escapeKey('a/b'), \
                     value: Object.spec{name: i.name}})";
        assert_eq!(
            evaluate(patch),
            Ok(json!([{"path": "/a~1b", "value": {"name": "a"}}]))
        );
    }
}
