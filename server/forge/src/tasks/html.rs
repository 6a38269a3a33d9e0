//! Turns the HTML of Jira's and Azure's editors into Markdown that an agent can read. Nothing is escaped, since the
//! result is never rendered.

/// Deeper lists are not indented further, so that the result cannot be much larger than the input.
const MAX_INDENT: usize = 8;

pub fn to_markdown(html: &str) -> String {
    let mut writer = Writer::default();
    let mut rest = html;
    while let Some(at) = find_tag(rest) {
        writer.text(&rest[..at]);
        rest = &rest[at + 1..];
        if let Some(comment) = rest.strip_prefix("!--") {
            rest = comment.split_once("-->").map_or("", |(_, after)| after);
            continue;
        }
        let (tag, after) = split_tag(rest);
        writer.tag(tag);
        rest = after;
    }
    writer.text(rest);
    writer.out.trim().replace('\u{a0}', " ")
}

/// A `<` that no name follows is text.
fn find_tag(text: &str) -> Option<usize> {
    let begins_tag = |c: char| c.is_ascii_alphabetic() || matches!(c, '/' | '!');
    text.match_indices('<').map(|(at, _)| at).find(|at| text[at + 1..].starts_with(begins_tag))
}

/// Splits at the `>` that is in no attribute's value.
fn split_tag(text: &str) -> (&str, &str) {
    let mut quote = None;
    for (at, character) in text.char_indices() {
        match (quote, character) {
            (None, '>') => return (&text[..at], &text[at + 1..]),
            (None, '"' | '\'') if text[..at].ends_with('=') => quote = Some(character),
            (Some(open), _) if open == character => quote = None,
            _ => {}
        }
    }
    (text, "")
}

fn attribute(tag: &str, name: &str) -> Option<String> {
    let (_, value) = tag.split_once(&format!(" {name}="))?;
    let value = match value.chars().next()? {
        quote @ ('"' | '\'') => value[1..].split(quote).next()?,
        _ => value.split_whitespace().next()?,
    };
    Some(decode(value))
}

#[derive(Default)]
struct Writer {
    out: String,
    /// For each open list, the number of its last item if it has numbers.
    lists: Vec<Option<usize>>,
    /// Where the open link's text starts, and its target.
    link: Option<(usize, String)>,
    /// Where the open code block's text starts.
    code_block: Option<usize>,
    /// How many cells the open row has so far.
    cells: Option<usize>,
    rows: usize,
    is_hidden: bool,
    /// Whether the last thing written is the marker of an item or a quote, whose text must follow on the same line.
    is_after_marker: bool,
}

impl Writer {
    fn text(&mut self, html: &str) {
        if self.is_hidden {
            return;
        }
        for character in decode(html).chars() {
            match character {
                // Editors indent code with these, so they are not merged like other spaces.
                '\u{a0}' => self.out.push(character),
                _ if self.code_block.is_some() => self.out.push(character),
                _ if character.is_whitespace() => self.space(),
                _ => {
                    self.out.push(character);
                    self.is_after_marker = false;
                }
            }
        }
    }

    fn space(&mut self) {
        if !self.out.is_empty() && !self.out.ends_with([' ', '\n']) {
            self.out.push(' ');
        }
    }

    /// Ends the text so far with at least `count` line ends.
    fn end_line(&mut self, count: usize) {
        if self.cells.is_some() || self.is_after_marker {
            return self.space();
        }
        self.out.truncate(self.out.trim_end_matches([' ', '\u{a0}']).len());
        let present = self.out.chars().rev().take(count).take_while(|c| *c == '\n').count();
        self.out += &"\n".repeat(count - present);
    }

    fn end_block(&mut self) {
        self.end_line(if self.lists.is_empty() { 2 } else { 1 });
    }

    fn marker(&mut self, marker: &str) {
        self.out += marker;
        self.is_after_marker = true;
    }

    fn tag(&mut self, tag: &str) {
        let is_start = !tag.starts_with('/');
        let name = tag.trim_start_matches('/').split(|c: char| !c.is_ascii_alphanumeric()).next().unwrap_or_default();
        let name = name.to_ascii_lowercase();
        if let Some(start) = self.code_block {
            match (name.as_str(), is_start) {
                ("br", _) => self.out.push('\n'),
                ("div" | "p", false) if !self.out.ends_with('\n') => self.out.push('\n'),
                ("pre", false) => self.end_code_block(start),
                _ => {}
            }
            return;
        }
        match (name.as_str(), is_start) {
            ("script" | "style", _) => self.is_hidden = is_start,
            ("br", _) if self.out.ends_with('\n') => self.end_line(2),
            ("br" | "div", _) => self.end_line(1),
            ("h1" | "h2" | "h3" | "h4" | "h5" | "h6", true) => {
                self.end_block();
                self.marker(&format!("{} ", "#".repeat(name[1..].parse().unwrap_or(1))));
            }
            ("blockquote", true) => {
                self.end_block();
                self.marker("> ");
            }
            ("h1" | "h2" | "h3" | "h4" | "h5" | "h6" | "blockquote", false) => {
                self.is_after_marker = false;
                self.end_block();
            }
            ("p" | "hr", _) => self.end_block(),
            ("b" | "strong", _) => self.out += "**",
            ("i" | "em", _) => self.out += "*",
            ("s" | "del" | "strike", _) => self.out += "~~",
            ("code" | "tt", _) => self.out += "`",
            ("pre", true) => {
                self.is_after_marker = false;
                self.end_block();
                self.link = None;
                self.code_block = Some(self.out.len());
            }
            ("ul" | "ol", true) => self.lists.push((name == "ol").then_some(0)),
            ("ul" | "ol", false) => {
                self.lists.pop();
                self.is_after_marker = false;
                self.end_block();
            }
            ("li", true) => self.start_item(),
            ("a", true) => {
                let target = attribute(tag, "href").filter(|target| target.starts_with("http"));
                self.link = target.map(|target| (self.out.len(), target));
            }
            ("a", false) => self.end_link(),
            ("img", true) => {
                let [alt, source] = ["alt", "src"].map(|name| attribute(tag, name).unwrap_or_default());
                self.out += &format!("![{alt}]({})", if source.starts_with("data:") { "" } else { &source });
            }
            ("table", _) => {
                (self.cells, self.rows) = (None, 0);
                self.end_block();
            }
            ("td" | "th", true) => {
                self.space();
                self.out += "| ";
                self.cells = Some(self.cells.unwrap_or(0) + 1);
            }
            ("tr", false) => self.end_row(),
            _ => {}
        }
    }

    fn start_item(&mut self) {
        self.is_after_marker = false;
        self.end_line(1);
        self.out += &"   ".repeat(self.lists.len().saturating_sub(1).min(MAX_INDENT));
        let marker = match self.lists.last_mut() {
            Some(Some(number)) => {
                *number += 1;
                format!("{number}. ")
            }
            _ => "- ".to_owned(),
        };
        self.marker(&marker);
    }

    fn end_link(&mut self) {
        let Some((start, target)) = self.link.take() else { return };
        if self.out.get(start..).is_some_and(|text| text.trim() != target) {
            self.out.insert(start, '[');
            self.out += &format!("]({target})");
        }
    }

    fn end_code_block(&mut self, start: usize) {
        let code = self.out.split_off(start);
        let longest_run = code.split(|c| c != '`').map(str::len).max().unwrap_or(0);
        let fence = "`".repeat(longest_run.max(2) + 1);
        self.out += &format!("{fence}\n{}\n{fence}", code.trim_start_matches(['\r', '\n']).trim_end());
        self.code_block = None;
        self.end_block();
    }

    fn end_row(&mut self) {
        let Some(cells) = self.cells.take() else { return };
        self.space();
        self.out += "|\n";
        self.rows += 1;
        if self.rows == 1 {
            self.out += &format!("{}|\n", "| --- ".repeat(cells));
        }
    }
}

fn decode(html: &str) -> String {
    let mut parts = html.split('&');
    let mut text = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let (character, rest) =
            part.split_once(';').and_then(|(name, rest)| Some((entity(name)?, rest))).unwrap_or(('&', part));
        text.push(character);
        text += rest;
    }
    text
}

fn entity(name: &str) -> Option<char> {
    match name {
        "amp" => Some('&'),
        "lt" => Some('<'),
        "gt" => Some('>'),
        "quot" | "ldquo" | "rdquo" => Some('"'),
        "apos" | "lsquo" | "rsquo" => Some('\''),
        "nbsp" => Some('\u{a0}'),
        "ndash" => Some('–'),
        "mdash" => Some('—'),
        "hellip" => Some('…'),
        _ => {
            let number = name.strip_prefix('#')?;
            let code =
                number.strip_prefix(['x', 'X']).map_or_else(|| number.parse(), |hex| u32::from_str_radix(hex, 16));
            char::from_u32(code.ok()?)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keeps_the_structure_and_the_code() {
        for (html, markdown) in [
            (
                "<h2><a name=\"x\"></a>Goal</h2>\n<p>Be <b>bold</b>,\n<tt>a &lt; b</tt></p>",
                "## Goal\n\nBe **bold**, `a < b`",
            ),
            ("<div>one</div><div><br></div><div>&nbsp; two<br/>\nthree</div>", "one\n\n  two\nthree"),
            ("<ol><li><p>a</p><ul><li>b</li></ul></li><li>c</li></ol>d", "1. a\n   - b\n2. c\n\nd"),
            ("<pre class=\"code\">\n<span>if</span> a:\n    ```&#x41;&#66;</pre>", "````\nif a:\n    ```AB\n````"),
            (
                "<a title='a>b' href=\"https://a.test/?a&amp;b\">é</a> <a href=\"#\">@me</a>",
                "[é](https://a.test/?a&b) @me",
            ),
            (
                "<table><tr><th>a</th><th>b</th></tr><tr><td><p>1</p></td><td>2</td></tr></table>",
                "| a | b |\n| --- | --- |\n| 1 | 2 |",
            ),
            ("<img src=\"data:image/png;base64,AA\" alt=\"Plan\"><!-- <b>x --><style>p {}</style>", "![Plan]()"),
            ("1 < 2 && R&D; &#xd800; <b", "1 < 2 && R&D; &#xd800; **"),
            ("é <a href=\"http://a.test\"></p>é</a></pre></tr></ul><a href=\"", "é\n[\né](http://a.test)"),
        ] {
            assert_eq!(to_markdown(html), markdown, "{html}");
        }
    }
}
