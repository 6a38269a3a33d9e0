//! Logins of the client that wait for their user to approve them in a browser. A restart forgets them.

use std::collections::VecDeque;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use super::credentials::{random_bytes, random_text};
use crate::store::Principal;

pub const DEVICE_CODE_LIFETIME: Duration = Duration::from_secs(600);
/// Anyone may start a login, so past this many the oldest is dropped.
const MAX_WAITING: usize = 10_000;
/// Without vowels a code spells no word, and no letter looks like a digit.
const LETTERS: &[u8; 16] = b"CDFGHJKMNPQRTVWX";

#[derive(Default)]
pub struct Devices(Mutex<VecDeque<DeviceLogin>>);

struct DeviceLogin {
    secret: String,
    code: String,
    started: Instant,
    answer: Poll,
}

pub enum Poll {
    Pending,
    Approved(Principal),
    Denied,
    Expired,
}

impl Devices {
    /// Returns the client's secret, and the code that its user is shown.
    pub fn begin(&self) -> (String, String) {
        let letters =
            String::from_iter(random_bytes()[..8].iter().map(|byte| char::from(LETTERS[usize::from(byte % 16)])));
        let secret = random_text();
        let shown = format!("{}-{}", &letters[..4], &letters[4..]);
        let mut waiting = self.waiting();
        if waiting.len() == MAX_WAITING {
            waiting.pop_front();
        }
        waiting.push_back(DeviceLogin {
            secret: secret.clone(),
            code: letters,
            started: Instant::now(),
            answer: Poll::Pending,
        });
        (secret, shown)
    }

    /// Returns false if no login waits under that code.
    pub fn answer(&self, typed: &str, answer: Poll) -> bool {
        let code = typed.to_uppercase().replace(|character: char| !character.is_alphanumeric(), "");
        let mut waiting = self.waiting();
        let device = waiting.iter_mut().find(|device| device.code == code && matches!(device.answer, Poll::Pending));
        let Some(device) = device else { return false };
        device.answer = answer;
        true
    }

    /// An approval or a denial is returned only once.
    pub fn poll(&self, secret: &str) -> Poll {
        let mut waiting = self.waiting();
        let Some(index) = waiting.iter().position(|device| device.secret == secret) else { return Poll::Expired };
        if matches!(waiting[index].answer, Poll::Pending) {
            return Poll::Pending;
        }
        waiting.remove(index).map_or(Poll::Expired, |device| device.answer)
    }

    fn waiting(&self) -> MutexGuard<'_, VecDeque<DeviceLogin>> {
        let mut waiting = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        while waiting.pop_front_if(|oldest| oldest.started.elapsed() > DEVICE_CODE_LIFETIME).is_some() {}
        waiting
    }
}
