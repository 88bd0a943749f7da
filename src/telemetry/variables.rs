//! Variables as the OpenTelemetry specification reads them: a value that cannot be used gets a
//! warning and counts as unset. None may stop a command, which may be someone's way out.

/// A reader of `OTEL_*` variables. It keeps its warnings, since there is nowhere to write them
/// until the variables are read.
#[derive(Default)]
pub struct OtelVariables {
    warnings: Vec<String>,
}

/// The value of a variable that is set and not blank.
pub fn variable(name: &str) -> Option<String> {
    let value = std::env::var_os(name)?;
    match value.to_string_lossy().trim() {
        "" => None,
        value => Some(value.to_owned()),
    }
}

impl OtelVariables {
    /// A variable as `parse` reads it in lower case. If that fails, the warning gives `advice`.
    pub fn read<T>(
        &mut self,
        name: &str,
        advice: &str,
        parse: impl FnOnce(&str) -> Option<T>,
    ) -> Option<T> {
        let value = variable(name)?;
        let parsed = parse(&value.to_ascii_lowercase());
        if parsed.is_none() {
            self.warn(format!("ignoring {name}, which is {value:?}; {advice}"));
        }
        parsed
    }

    pub fn flag(&mut self, name: &str) -> Option<bool> {
        self.read(name, "use true or false", |value| value.parse().ok())
    }

    /// A whole number. Zero stands for the default.
    pub fn number(&mut self, name: &str) -> Option<u64> {
        let advice = "give a whole number, with no unit";
        let number = self.read(name, advice, |value| value.parse::<u32>().ok());
        number.map(u64::from).filter(|number| *number > 0)
    }

    /// Adds a warning once, though both signals may read the variable.
    pub fn warn(&mut self, warning: String) {
        if !self.warnings.contains(&warning) {
            self.warnings.push(warning);
        }
    }

    pub fn log_warnings(self) {
        for warning in self.warnings {
            tracing::warn!("{warning}");
        }
    }
}
