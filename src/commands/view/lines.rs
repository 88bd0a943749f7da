//! The lines of a stream of any length and encoding, in bounded memory.

use std::io::{self, BufRead, BufReader, Read};

/// Far above the largest record that the proxy writes.
const LONGEST: usize = 1 << 20;

/// Calls `each` with every line as UTF-8, or with `None` for one that is too long to be a record.
pub fn for_each(mut input: impl Read, each: impl FnMut(Option<&[u8]>)) -> io::Result<()> {
    let mut mark = Vec::new();
    input.by_ref().take(2).read_to_end(&mut mark)?;
    match mark[..] {
        [0xff, 0xfe] | [0xfe, 0xff] => split(
            Utf16 {
                input,
                mark,
                raw: Vec::new(),
                text: Default::default(),
            },
            each,
        ),
        _ => split(mark.chain(input), each),
    }
}

fn split(input: impl Read, mut each: impl FnMut(Option<&[u8]>)) -> io::Result<()> {
    let (mut input, mut line) = (BufReader::with_capacity(1 << 16, input), Vec::new());
    while input
        .by_ref()
        .take(LONGEST as u64)
        .read_until(b'\n', &mut line)?
        > 0
    {
        if line.len() == LONGEST && !line.ends_with(b"\n") {
            input.skip_until(b'\n')?;
            each(None);
        } else {
            each(Some(line.strip_prefix(b"\xef\xbb\xbf").unwrap_or(&line)));
        }
        line.clear();
    }
    Ok(())
}

/// Reads UTF-16, as PowerShell's `>` writes it, as UTF-8.
struct Utf16<R> {
    input: R,
    mark: Vec<u8>,
    raw: Vec<u8>,
    text: io::Cursor<String>,
}

impl<R: Read> Read for Utf16<R> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        if self.text.fill_buf()?.is_empty() {
            self.raw.clone_from(&self.mark);
            self.input
                .by_ref()
                .take(1 << 16)
                .read_to_end(&mut self.raw)?;
            // A surrogate pair must not be split between two chunks.
            let high_byte = self.raw[self.raw.len() - if self.mark[0] == 0xff { 1 } else { 2 }];
            if (0xd8..0xdc).contains(&high_byte) {
                self.input.by_ref().take(2).read_to_end(&mut self.raw)?;
            }
            self.text = io::Cursor::new(crate::util::text::decode(&self.raw).into_owned());
        }
        self.text.read(out)
    }
}
