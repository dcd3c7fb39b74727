//! Shows what happened: as a table, as JSON, as JUnit XML, and as a page with timelines.

mod junit;
pub mod results;
mod table;
pub mod timeline;

/// Makes any text safe inside HTML and XML. XML 1.0 has no way to write the characters that this leaves out.
fn escape(text: &str) -> String {
    let is_forbidden =
        |c: char| (c.is_control() && c != '\n') || matches!(c, '\u{fffe}' | '\u{ffff}');
    let text = text.replace(is_forbidden, " ");
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}
