//! Later generations of the client. None of them is run: see `support::later`.

mod dialects;
mod features;
mod parts;
mod runtimes;
