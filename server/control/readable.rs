//! Numbers, times and JSON as people read them.

use std::time::{Duration, SystemTime};

pub fn size(bytes: u64) -> String {
    match (bytes.max(1).ilog2() / 10).min(4) {
        0 => format!("{bytes} B"),
        power => {
            let amount = bytes as f64 / (1_u64 << (10 * power)) as f64;
            let unit = ["KiB", "MiB", "GiB", "TiB"][power as usize - 1];
            format!("{amount:.1} {unit}")
        }
    }
}

pub fn duration(milliseconds: i64) -> String {
    match milliseconds.max(0) / 1000 {
        0 => format!("{} ms", milliseconds.max(0)),
        seconds @ ..60 => format!("{seconds}s"),
        seconds @ ..3600 => format!("{}m {}s", seconds / 60, seconds % 60),
        seconds => format!("{}h {}m", seconds / 3600, seconds / 60 % 60),
    }
}

/// A duration as a flag takes it, such as `7d` or `1h 30m`.
pub fn setting(duration: Duration) -> String {
    humantime::format_duration(duration).to_string().replace("days", "d").replace("day", "d")
}

pub fn count(number: u64) -> String {
    match number {
        ..1000 => number.to_string(),
        1000..999_950 => format!("{:.1}k", number as f64 / 1e3),
        _ => format!("{:.1}M", number as f64 / 1e6),
    }
}

pub fn runs(number: usize) -> String {
    format!("{number} {}", if number == 1 { "run" } else { "runs" })
}

/// Formats Unix milliseconds as RFC 3339.
pub fn utc(milliseconds: i64) -> String {
    humantime::format_rfc3339_millis(SystemTime::UNIX_EPOCH + Duration::from_millis(milliseconds.unsigned_abs()))
        .to_string()
}

/// The day in UTC, such as `2030-01-31`.
pub fn date(milliseconds: i64) -> String {
    utc(milliseconds).split('T').next().unwrap_or_default().to_owned()
}

/// Pretty-prints JSON, with its keys in the order in which they were written.
pub fn indented(json: &str) -> serde_json::Result<String> {
    let mut text = Vec::new();
    serde_transcode::transcode(
        &mut serde_json::Deserializer::from_str(json),
        &mut serde_json::Serializer::pretty(&mut text),
    )?;
    Ok(String::from_utf8_lossy(&text).into_owned())
}
