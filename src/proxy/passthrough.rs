//! The other ports of a Service that `attach` has pointed at this pod. Their bytes pass unread.

use std::str::FromStr;
use std::time::Duration;

use tokio::net::{TcpListener, TcpStream};

use crate::upstream::tune;

/// `PORT=HOST:PORT`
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
                tokio::time::sleep(Duration::from_millis(20)).await;
                continue;
            };
            let destination = self.destination.clone();
            tokio::spawn(async move {
                let mut server = TcpStream::connect(destination).await?;
                tune(&caller);
                tune(&server);
                tokio::io::copy_bidirectional(&mut caller, &mut server).await
            });
        }
    }
}
