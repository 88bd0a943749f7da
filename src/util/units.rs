//! Durations and sizes, as flags give them and as people read them.

use std::time::Duration;

/// The longest duration that a flag takes. It keeps every sum of a clock reading and a flag's value
/// in range.
const MAX_DURATION: Duration = Duration::from_secs(366 * 24 * 3600);

pub fn parse_duration(text: &str) -> Result<Duration, String> {
    match humantime::parse_duration(text.trim()) {
        Ok(duration) if duration <= MAX_DURATION => Ok(duration),
        Ok(_) => Err("that is more than a year; give a duration such as 250ms, 10s or 15m".into()),
        Err(_) => Err("give a duration with its unit, such as 250ms, 10s or 15m".into()),
    }
}

/// As `parse_duration`, for a flag that must be above zero.
pub fn parse_lifetime(text: &str) -> Result<Duration, String> {
    match parse_duration(text)? {
        Duration::ZERO => Err("give a duration above zero, such as 15m".into()),
        duration => Ok(duration),
    }
}

pub fn parse_size(text: &str) -> Result<u64, String> {
    let size = text.trim().parse::<bytesize::ByteSize>();
    size.map(|size| size.as_u64())
        .map_err(|_| "give a size such as 512KiB or 64MiB".into())
}

/// Milliseconds, to the microsecond.
pub fn millis(duration: Duration) -> f64 {
    duration.as_micros() as f64 / 1000.0
}

/// Milliseconds as people read them, in the unit that suits their size.
pub fn show_millis(ms: f64) -> String {
    match ms {
        ..10.0 => format!("{ms:.1} ms"),
        ..999.5 => format!("{ms:.0} ms"),
        ..120e3 if ms % 1000.0 == 0.0 => format!("{:.0} s", ms / 1e3),
        ..120e3 => format!("{:.2} s", ms / 1e3),
        ..7200e3 => format!("{:.0} min", ms / 60e3),
        ..172_800e3 => format!("{:.0} h", ms / 3600e3),
        _ => format!("{:.0} days", ms / 86_400e3),
    }
}

pub fn show_duration(duration: Duration) -> String {
    show_millis(millis(duration))
}

pub fn show_size(bytes: u64) -> String {
    bytesize::ByteSize(bytes).to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_need_a_unit_except_zero() {
        assert_eq!(parse_duration("1m30s"), Ok(Duration::from_secs(90)));
        assert_eq!(parse_duration("1.5s"), Ok(Duration::from_millis(1500)));
        assert_eq!(parse_duration("0"), Ok(Duration::ZERO));
        assert!(parse_duration("10").is_err());
        assert!(parse_duration("500000000000years").is_err());
    }

    #[test]
    fn sizes_take_kubernetes_suffixes_too() {
        assert_eq!(parse_size("64MiB"), Ok(64 << 20));
        assert_eq!(parse_size("64Mi"), Ok(64 << 20));
        assert_eq!(parse_size("1000"), Ok(1000));
        assert!(parse_size("lots").is_err());
    }
}
