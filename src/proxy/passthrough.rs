//! The other ports of a Service that `attach` has pointed at this pod. Their bytes pass unread.

use std::str::FromStr;

use tokio::net::{TcpListener, TcpStream};

use crate::net::{ACCEPT_RETRY_PAUSE, set_socket_options};

/// A port whose connections are copied to another address, written as `PORT=HOST:PORT`.
#[derive(Clone)]
pub struct Passthrough {
    pub port: u16,
    destination: String,
}

impl FromStr for Passthrough {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parse = |(port, destination): (&str, &str)| {
            Some(Self {
                port: port.parse().ok()?,
                destination: destination.into(),
            })
        };
        text.split_once('=')
            .and_then(parse)
            .ok_or("give PORT=HOST:PORT")
    }
}

impl Passthrough {
    pub async fn serve(self, listener: TcpListener) {
        loop {
            let Ok((mut caller, _)) = listener.accept().await else {
                tokio::time::sleep(ACCEPT_RETRY_PAUSE).await;
                continue;
            };
            let destination = self.destination.clone();
            tokio::spawn(async move {
                let mut server = TcpStream::connect(destination).await?;
                set_socket_options(&caller);
                set_socket_options(&server);
                tokio::io::copy_bidirectional(&mut caller, &mut server).await
            });
        }
    }
}
