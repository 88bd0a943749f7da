//! Go's `mime.ParseMediaType`. The type never picks the decoder, but one that does not parse
//! fails the call.

/// Whether Go parses this Content-Type.
pub fn parses(header: &str) -> bool {
    if header == "application/json" {
        return true;
    }
    let (base, mut rest) = header.split_at(header.find(';').unwrap_or(header.len()));
    let is_token = |text: &str| !text.is_empty() && text.chars().all(is_token_char);
    if !base.trim().splitn(2, '/').all(is_token) {
        return false;
    }
    let mut seen: Vec<(String, String)> = Vec::new();
    while !matches!(rest.trim(), "" | ";") {
        let Some((name, value, after)) = parameter(rest) else {
            return false;
        };
        match seen.iter().find(|(earlier, _)| *earlier == name) {
            Some((_, earlier)) if *earlier != value => return false,
            // The cap keeps a header of endless parameters linear.
            None if seen.len() < 64 => seen.push((name, value)),
            _ => {}
        }
        rest = after;
    }
    true
}

fn is_token_char(c: char) -> bool {
    c.is_ascii_graphic() && !br#"()<>@,;:\"/[]?="#.contains(&(c as u8))
}

fn token(text: &str) -> Option<(&str, &str)> {
    let end = text.find(|c| !is_token_char(c)).unwrap_or(text.len());
    (end > 0).then(|| text.split_at(end))
}

/// The name and value of the parameter that the text starts with, and the rest.
fn parameter(text: &str) -> Option<(String, String, &str)> {
    let (name, rest) = token(text.trim_start().strip_prefix(';')?.trim_start())?;
    let rest = rest.trim_start().strip_prefix('=')?.trim_start();
    let (value, rest) = match rest.strip_prefix('"') {
        Some(quoted) => {
            let mut escaped = false;
            let end = quoted.find(|c| {
                let closes = c == '"' && !escaped;
                escaped = c == '\\' && !escaped;
                closes
            })?;
            (&quoted[..end], &quoted[end + 1..])
        }
        None => token(rest)?,
    };
    Some((name.to_ascii_lowercase(), value.to_owned(), rest))
}
