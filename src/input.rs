//! Input of any length, in bounded memory.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Cursor, Read};
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Duration;

use encoding_rs_io::DecodeReaderBytes;
use flate2::read::MultiGzDecoder;
use tokio_util::sync::CancellationToken;

/// The bytes with which a gzip file starts.
const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];

/// Opens a file to read. `-` is stdin.
pub fn open(path: &Path) -> io::Result<File> {
    if path == Path::new("-") {
        return io::stdin().as_fd().try_clone_to_owned().map(File::from);
    }
    File::open(path)
}

/// Input that ends early once it is told to, even while a read waits for more.
pub struct StoppableInput {
    blocks: Receiver<io::Result<Vec<u8>>>,
    block: Cursor<Vec<u8>>,
    stop: CancellationToken,
}

/// The file, up to its end or until `stop`.
pub fn until(mut file: File, stop: CancellationToken) -> StoppableInput {
    let (sender, blocks) = mpsc::sync_channel(1);
    std::thread::spawn(move || {
        let mut buffer = vec![0; 1 << 16];
        loop {
            let block = file
                .read(&mut buffer)
                .map(|length| buffer[..length].to_vec());
            if block.as_ref().is_ok_and(Vec::is_empty) || sender.send(block).is_err() {
                return;
            }
        }
    });
    StoppableInput {
        blocks,
        block: Cursor::default(),
        stop,
    }
}

impl Read for StoppableInput {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.block.fill_buf()?.is_empty() && !self.stop.is_cancelled() {
            match self.blocks.recv_timeout(Duration::from_millis(100)) {
                Ok(block) => self.block = Cursor::new(block?),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => break,
            }
        }
        self.block.read(buffer)
    }
}

/// All of the input, or `None` as soon as it is longer than `limit`.
pub fn at_most(input: impl Read, limit: usize) -> io::Result<Option<Vec<u8>>> {
    let mut bytes = Vec::new();
    input.take(limit as u64 + 1).read_to_end(&mut bytes)?;
    Ok((bytes.len() <= limit).then_some(bytes))
}

/// The input, unpacked if it is gzipped, as a rotated log is.
pub fn unpacked(mut input: impl Read + 'static) -> io::Result<Box<dyn Read>> {
    let mut start = Vec::new();
    input.by_ref().take(2).read_to_end(&mut start)?;
    let is_packed = start == GZIP_MAGIC;
    let whole = Cursor::new(start).chain(input);
    Ok(if is_packed {
        Box::new(MultiGzDecoder::new(whole))
    } else {
        Box::new(whole)
    })
}

/// One line that `Lines` has read.
pub enum Line<'a> {
    /// The line, with its line break.
    Text(&'a [u8]),
    /// A line over the limit, which is skipped.
    TooLong,
}

/// The lines of a text that may be gzipped or in UTF-16.
pub struct Lines {
    input: Box<dyn BufRead>,
    line: Vec<u8>,
    max_line_bytes: usize,
    offset: u64,
}

impl Lines {
    pub fn of(input: impl Read + 'static, max_line_bytes: usize) -> io::Result<Self> {
        let decoded = DecodeReaderBytes::new(unpacked(input)?);
        Ok(Self {
            input: Box::new(BufReader::with_capacity(1 << 16, decoded)),
            line: Vec::new(),
            max_line_bytes,
            offset: 0,
        })
    }

    /// How much of the text has been read.
    pub fn offset(&self) -> u64 {
        self.offset
    }

    /// The next line, or `None` at the end.
    pub fn read(&mut self) -> io::Result<Option<Line<'_>>> {
        let is_unfinished =
            |line: &[u8]| line.len() == self.max_line_bytes && !line.ends_with(b"\n");
        // The rest of a long line is skipped only now, so that a caller can give up on one that
        // never ends.
        if is_unfinished(&self.line) {
            self.offset += self.input.skip_until(b'\n')? as u64;
        }
        self.line.clear();
        let mut bounded = self.input.by_ref().take(self.max_line_bytes as u64);
        self.offset += bounded.read_until(b'\n', &mut self.line)? as u64;
        Ok(match &self.line[..] {
            [] => None,
            line if is_unfinished(line) => Some(Line::TooLong),
            line => Some(Line::Text(line)),
        })
    }
}
