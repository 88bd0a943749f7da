//! Prometheus's text format.

use std::borrow::Cow;

/// One line of metrics: a name, labels and a value.
#[derive(Debug, PartialEq)]
pub struct Sample<'a> {
    pub name: &'a str,
    /// The name and the labels, as written.
    pub series: &'a str,
    labels: Vec<(&'a str, Cow<'a, str>)>,
    pub value: f64,
}

impl<'a> Sample<'a> {
    /// A label's value. It is empty if there is no such label, which to Prometheus is the same.
    pub fn label(&self, key: &str) -> &str {
        let found = self.labels.iter().find(|(name, _)| *name == key);
        found.map_or("", |(_, value)| value)
    }

    fn parse(line: &'a str) -> Option<Self> {
        let (name, mut rest) = line.split_at(line.find(['{', ' '])?);
        let mut labels = Vec::new();
        if let Some(mut inside) = rest.strip_prefix('{') {
            rest = loop {
                inside = inside.trim_start_matches([',', ' ']);
                if let Some(after) = inside.strip_prefix('}') {
                    break after;
                }
                let (key, quoted) = inside.split_once("=\"")?;
                let (value, after) = until_quote(quoted)?;
                labels.push((key, value));
                inside = after;
            };
        }
        Some(Self {
            name,
            series: &line[..line.len() - rest.len()],
            labels,
            // A timestamp may follow.
            value: rest.split_whitespace().next()?.parse().ok()?,
        })
    }
}

/// The samples on the lines that `wanted` picks, so that the rest of a long page costs little.
pub fn samples(page: &str, wanted: impl Fn(&str) -> bool) -> impl Iterator<Item = Sample<'_>> {
    page.lines()
        .filter(move |line| !line.starts_with('#') && wanted(line))
        .filter_map(Sample::parse)
}

/// A label's value, and what follows its closing quote.
fn until_quote(text: &str) -> Option<(Cow<'_, str>, &str)> {
    let (plain, rest) = text.split_at(text.find(['"', '\\'])?);
    if let Some(after) = rest.strip_prefix('"') {
        return Some((plain.into(), after));
    }
    let (mut value, mut rest) = (plain.to_owned(), rest.chars());
    loop {
        value.push(match rest.next()? {
            '"' => return Some((value.into(), rest.as_str())),
            '\\' => rest.next().map(|c| if c == 'n' { '\n' } else { c })?,
            other => other,
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_label_may_hold_the_formats_own_punctuation() {
        let page = r#"# HELP a_total x 1
a_total{policy="a\"} 7,name=\"b\\\n",name="é",} 1.5e+06 1700000000
broken{name="x 3
up 1"#;
        let found: Vec<_> = samples(page, |_| true).collect();
        assert_eq!(found.len(), 2);
        assert_eq!(found[0].label("policy"), "a\"} 7,name=\"b\\\n");
        assert_eq!((found[0].label("name"), found[0].value), ("é", 1.5e6));
        assert_eq!((found[1].series, found[1].label("name")), ("up", ""));
    }
}
