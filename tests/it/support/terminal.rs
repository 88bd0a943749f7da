//! A pseudo-terminal.

use std::fs::File;
use std::process::{Command, Stdio};

use rustix::pty::{OpenptFlags, grantpt, openpt, ptsname, unlockpt};
use rustix::termios::{Winsize, tcsetwinsize};

use super::process::Output;

/// The side to type into, and the side for a process.
pub fn terminal() -> (File, File) {
    let keyboard = openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY).unwrap();
    grantpt(&keyboard).unwrap();
    unlockpt(&keyboard).unwrap();
    let name = ptsname(&keyboard, Vec::new()).unwrap();
    let side = File::options()
        .read(true)
        .write(true)
        .open(name.to_str().unwrap());
    (keyboard.into(), side.unwrap())
}

/// All that the command shows on a terminal of 80 columns, which only a command to copy may overrun.
#[track_caller]
pub fn assert_fits(mut command: Command) -> String {
    let ((controller, side), screen) = (terminal(), Output::default());
    tcsetwinsize(
        &side,
        Winsize {
            ws_row: 24,
            ws_col: 80,
            ws_xpixel: 0,
            ws_ypixel: 0,
        },
    )
    .unwrap();
    let reading = screen.gather(controller);
    command.env("NO_COLOR", "1").stdin(Stdio::null());
    command
        .stdout(side.try_clone().unwrap())
        .stderr(side)
        .status()
        .unwrap();
    drop(command);
    reading.join().unwrap();
    let text = screen.text().replace('\r', "");
    // A progress bar leaves its escapes behind.
    for line in text
        .lines()
        .filter_map(|line| line.rsplit("\x1b[2K").next())
    {
        let is_command = ["webhook-tap ", "kubectl ", "echo "]
            .iter()
            .any(|start| line.trim_start_matches([' ', '`']).starts_with(start));
        assert!(line.chars().count() <= 80 || is_command, "{line}\n\n{text}");
    }
    text
}
