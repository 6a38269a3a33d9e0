//! Logins of the client that wait for their user to approve them in a browser. A restart forgets them.

use std::collections::VecDeque;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use super::credentials::{random_bytes, random_text};
use crate::store::Principal;

pub const DEVICE_LIFE: Duration = Duration::from_secs(600);
/// Anyone may start one, so past this the oldest gives way.
const MAX_WAITING: usize = 10_000;
/// No vowels, so no words; nothing that looks like a digit.
const LETTERS: &[u8; 16] = b"CDFGHJKMNPQRTVWX";

#[derive(Default)]
pub struct Devices(Mutex<VecDeque<Device>>);

struct Device {
    secret: String,
    code: String,
    began: Instant,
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
        let (secret, shown, mut waiting) =
            (random_text(), format!("{}-{}", &letters[..4], &letters[4..]), self.waiting());
        if waiting.len() == MAX_WAITING {
            waiting.pop_front();
        }
        waiting.push_back(Device {
            secret: secret.clone(),
            code: letters,
            began: Instant::now(),
            answer: Poll::Pending,
        });
        (secret, shown)
    }

    /// Returns false if no login waits under that code.
    pub fn answer(&self, typed: &str, answer: Poll) -> bool {
        let (code, mut waiting) = (typed.to_uppercase().replace(|it: char| !it.is_alphanumeric(), ""), self.waiting());
        let device = waiting.iter_mut().find(|device| device.code == code && matches!(device.answer, Poll::Pending));
        device.map(|device| device.answer = answer).is_some()
    }

    /// An answer is given once.
    pub fn poll(&self, secret: &str) -> Poll {
        let mut waiting = self.waiting();
        match waiting.iter().position(|device| device.secret == secret) {
            Some(index) if matches!(waiting[index].answer, Poll::Pending) => Poll::Pending,
            found => found.and_then(|index| waiting.remove(index)).map_or(Poll::Expired, |device| device.answer),
        }
    }

    fn waiting(&self) -> MutexGuard<'_, VecDeque<Device>> {
        let mut waiting = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        while waiting.pop_front_if(|oldest| oldest.began.elapsed() > DEVICE_LIFE).is_some() {}
        waiting
    }
}
