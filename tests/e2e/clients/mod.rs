//! Later generations of the client. None of them is run: see `testkit::later_client`.

mod dialects;
mod features;
mod parts;
mod runtimes;
