//! What the name of a variable or a field says about its value.

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    Secret,
    /// The value identifies a key, and opens nothing by itself.
    KeyId,
    Setting,
    Unknown,
}

/// These name a secret wherever they stand, also at the end of a word, as in `PGPASSWORD`.
const SECRET_ENDINGS: &str = "accesskey apikey credential passcode passphrase passwd password privatekey secret token";
const SECRET_ABBREVIATIONS: &str = "cred pass pat pw pwd";
/// These name a secret only as the last word: `session_store` and `key_prefix` are not secrets.
const SECRET_LAST_WORDS: &str = "auth authorization bearer cookie jwt key keys mnemonic oauth pin private salt \
    session sessionid sig signature webhook";
/// As a name's last word, these describe a secret without naming one, as in `token_uri`.
const ATTRIBUTES: &str = "alg algorithm arn at audience dir domain email endpoint expiration expires expiry file \
    format header host issuer mechanism method mode name path port provider region scheme scope source timeout ttl \
    type uri url user version";
const ATTRIBUTE_ENDINGS: &str = "host mode name user";
/// As a name's last word, these make it a setting, unless another word names a secret.
const SETTINGS: &str = "account addr address app base branch bucket catalog channel cluster commit context \
    database db deployment digest env environment fingerprint id image level locale location model namespace org \
    organization owner pgdatabase pgport profile project protocol registry repo repository resource role schema \
    server service sha stage subscription suffix team tenant uid warehouse workspace zone";
const PUBLIC_WORDS: &str = "ca cert certificate pub public publishable";

pub fn role_of(name: &str, value: &str) -> Role {
    let words = words_of(name);
    let Some(last) = words.last() else { return Role::Unknown };
    let has = |list: &str| words.iter().any(|word| is_in(list, word));
    // `api_key` counts as `apikey` does.
    let joined = Vec::from_iter(words.windows(2).map(<[String]>::concat));
    let names_a_secret = words.iter().chain(&joined).any(|word| is_secret_word(word))
        || is_in(SECRET_LAST_WORDS, last)
        || joined.last().is_some_and(|word| is_in(SECRET_LAST_WORDS, word));

    // Whoever knows a webhook's address can post to it, and curl takes `user:password` as its user.
    if has("webhook") && is_in("uri url", last) || last == "user" && value.contains(':') {
        return Role::Secret;
    }
    if is_in(ATTRIBUTES, last) || ends_in(ATTRIBUTE_ENDINGS, last) || has("pub public publishable") && last == "key" {
        return Role::Setting;
    }
    if last == "id" && has("accesskey key") {
        return Role::KeyId;
    }
    if names_a_secret {
        return Role::Secret;
    }
    if last != "id" && has(SECRET_LAST_WORDS) {
        return Role::Unknown;
    }
    if is_in(SETTINGS, last) || has(PUBLIC_WORDS) { Role::Setting } else { Role::Unknown }
}

/// Whether every member of an object with this name is a secret, whatever its own name.
pub fn is_map_of_secrets(name: &str) -> bool {
    words_of(name).last().is_some_and(|last| matches!(last.as_str(), "keys" | "passwords" | "secrets" | "tokens"))
}

fn is_secret_word(word: &str) -> bool {
    let word = word.trim_end_matches(|c: char| c.is_ascii_digit());
    let singular = word.strip_suffix('s').unwrap_or(word);
    is_in(SECRET_ABBREVIATIONS, word) || is_in(SECRET_ABBREVIATIONS, singular) || ends_in(SECRET_ENDINGS, singular)
}

fn is_in(list: &str, word: &str) -> bool {
    list.split(' ').any(|listed| listed == word)
}

fn ends_in(list: &str, word: &str) -> bool {
    list.split(' ').any(|ending| word.ends_with(ending))
}

/// The words of `snake_case`, `kebab-case` or `camelCase`, in lower case.
fn words_of(name: &str) -> Vec<String> {
    let mut spaced = String::new();
    let mut previous = ' ';
    for character in name.chars() {
        if previous.is_ascii_lowercase() && character.is_ascii_uppercase() {
            spaced.push(' ');
        }
        spaced.push(if character.is_ascii_alphanumeric() { character.to_ascii_lowercase() } else { ' ' });
        previous = character;
    }
    spaced.split_whitespace().map(String::from).collect()
}
