//! A network that breaks: it forwards a TCP port, and cuts a connection when a closure says so.

use std::io::{self, Read, Write};
use std::net::{IpAddr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::thread::spawn;

#[derive(Clone, Copy, PartialEq)]
pub enum Action {
    Forward,
    /// The connection ends before these bytes arrive.
    CutBefore,
    /// They arrive, but their answer does not.
    CutAfter,
}

/// `decide` sees each piece, and whether it is on its way to `target`. Returns the address to connect to.
pub fn relay(
    ip: IpAddr,
    target: SocketAddr,
    decide: impl Fn(bool, &[u8]) -> Action + Send + Sync + 'static,
) -> SocketAddr {
    let (listener, decide) = (TcpListener::bind((ip, 0)).unwrap(), Arc::new(decide));
    let address = listener.local_addr().unwrap();
    spawn(move || {
        for near in listener.incoming().flatten() {
            let Ok(far) = TcpStream::connect(target) else { continue };
            for (from, to, is_outward) in [(&near, &far, true), (&far, &near, false)] {
                let (from, to, decide) = (from.try_clone().unwrap(), to.try_clone().unwrap(), decide.clone());
                spawn(move || {
                    let _ = pump(&from, &to, |piece| decide(is_outward, piece));
                    let _ = (from.shutdown(Shutdown::Both), to.shutdown(Shutdown::Both));
                });
            }
        }
    });
    address
}

fn pump(mut from: &TcpStream, mut to: &TcpStream, decide: impl Fn(&[u8]) -> Action) -> io::Result<()> {
    to.set_nodelay(true)?;
    let mut buffer = vec![0; 64 << 10];
    while let count @ 1.. = from.read(&mut buffer)? {
        match decide(&buffer[..count]) {
            Action::Forward => to.write_all(&buffer[..count])?,
            Action::CutBefore => break,
            Action::CutAfter => return from.shutdown(Shutdown::Both).and(to.write_all(&buffer[..count])),
        }
    }
    Ok(())
}
