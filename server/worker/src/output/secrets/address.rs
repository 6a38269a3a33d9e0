//! Takes a URL apart. A strict parser would refuse many that drivers accept, and would respell the password.

pub struct Address<'a> {
    pub scheme: &'a str,
    pub user: &'a str,
    pub password: Option<&'a str>,
    pub path: &'a str,
    /// The query and the fragment, or the `;name=value` of JDBC.
    pub parameters: &'a str,
}

impl<'a> Address<'a> {
    /// The URLs in a line.
    pub fn all_in(line: &'a str) -> Vec<Self> {
        let pieces: Vec<_> = line.split("://").collect();
        let address = |pair: &[&'a str]| {
            let scheme = pair[0].rsplit(|c: char| !c.is_ascii_alphanumeric()).next().unwrap_or_default();
            Self::parse(scheme, pair[1].split([' ', '\t', '"']).next().unwrap_or_default())
        };
        pieces.windows(2).map(address).collect()
    }

    /// `rest` is what follows `://`.
    pub fn parse(scheme: &'a str, rest: &'a str) -> Self {
        let authority = rest.split(['/', '?', '#', ';']).next().unwrap_or_default();
        let has_bad_port =
            authority.rsplit_once(':').is_some_and(|(_, port)| !port.ends_with(']') && port.parse::<u16>().is_err());
        // What seems a bad port is the start of a password with a `/` or the like in it.
        let login_end = authority.rfind('@').or_else(|| rest.rfind('@').filter(|_| has_bad_port));
        let (login, location) = login_end.map_or(("", rest), |at| (&rest[..at], &rest[at + 1..]));
        let (user, password) = login.split_once(':').map_or((login, None), |(user, password)| (user, Some(password)));
        let (location, parameters) = location.split_once(['?', '#', ';']).unwrap_or((location, ""));
        let path = location.split_once('/').map_or("", |(_, path)| path);
        Self { scheme, user, password, path, parameters }
    }
}

/// Whether the whole text is one URL, or a list of them.
pub fn is_address(text: &str) -> bool {
    let is_scheme = |scheme: &str| scheme.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"+-.:".contains(&byte));
    text.split_once("://").is_some_and(|(scheme, _)| is_scheme(scheme)) && !text.contains(char::is_whitespace)
}
