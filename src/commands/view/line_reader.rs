//! The lines of a stream of any length and encoding, in bounded memory.

use std::io::{self, BufRead, BufReader, Read};

use encoding_rs_io::DecodeReaderBytes;

/// Far above the largest record that the proxy writes.
const LONGEST: usize = 1 << 20;

/// Calls `each` with every line as UTF-8, or with `None` for one that is too long to be a record.
pub fn for_each(input: impl Read, mut each: impl FnMut(Option<&[u8]>)) -> io::Result<()> {
    let mut input = BufReader::with_capacity(1 << 16, DecodeReaderBytes::new(input));
    let mut line = Vec::new();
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
            each(Some(&line));
        }
        line.clear();
    }
    Ok(())
}
