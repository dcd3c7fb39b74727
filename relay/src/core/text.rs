//! Reads text as people really save it.

/// Strips what editors add around a text: a byte order mark, spaces and line ends.
pub fn trim(text: &str) -> &str {
    text.trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}')
}

/// Reads plain decimal digits. `str::parse` alone would also take a sign.
pub fn decimal<T: std::str::FromStr>(text: &str) -> Option<T> {
    text.bytes().all(|byte| byte.is_ascii_digit()).then(|| text.parse().ok())?
}

/// Also strips one pair of quotes, which `docker --env-file` leaves around a value.
pub fn clean(text: &str) -> &str {
    let text = trim(text);
    let unquoted =
        ['"', '\''].into_iter().find_map(|quote| text.strip_prefix(quote)?.strip_suffix(quote));
    unquoted.map_or(text, trim)
}
