//! Where the headers and values of a valid TOML text lie.

use std::ops::Range;

use toml_edit::Key;
use toml_parser::Source;
use toml_parser::lexer::{Token, TokenKind};

/// A header and the lines under it. The first section is the top level, with an empty header.
#[derive(Debug, Clone, Default)]
pub(super) struct Section {
    pub key: Vec<String>,
    /// The header's whole line.
    pub header: Range<usize>,
    /// In or under a `[[list of tables]]`, where a key names no single value.
    pub listed: bool,
    pub entries: Vec<Entry>,
}

/// A `key = value`.
#[derive(Debug, Clone)]
pub(super) struct Entry {
    /// From the top of the file.
    pub key: Vec<String>,
    /// What goes when it is removed: its lines, or itself and a comma in an inline table.
    pub extent: Range<usize>,
    pub value: Range<usize>,
    /// In a list or an inline table, the end of the last item or else of the opening bracket.
    pub content_end: usize,
    pub inline: bool,
    pub members: Vec<Entry>,
}

impl Entry {
    pub(super) fn with_members(&self) -> Vec<&Self> {
        std::iter::once(self)
            .chain(self.members.iter().flat_map(Self::with_members))
            .collect()
    }
}

/// `text` has been parsed, which also bounds its depth, and ends in a line end.
pub(super) fn read(text: &str) -> Vec<Section> {
    let blank = |token: &Token| {
        matches!(
            token.kind(),
            TokenKind::Whitespace | TokenKind::Comment | TokenKind::Eof
        )
    };
    let tokens: Vec<_> = Source::new(text)
        .lex()
        .filter(|token| !blank(token))
        .collect();
    let mut sections = Vec::new();
    let mut current = Section::default();
    let mut lists: Vec<Vec<String>> = Vec::new();
    for statement in split(&tokens, TokenKind::Newline) {
        let Range { start, end } = span(statement);
        let start = text[..start].rfind('\n').map_or(0, |at| at + 1);
        let line = start..text[end..].find('\n').map_or(text.len(), |at| end + at + 1);
        let brackets = statement
            .iter()
            .take_while(|token| token.kind() == TokenKind::LeftSquareBracket)
            .count();
        if brackets == 0 {
            current
                .entries
                .extend(entry(text, &current.key, statement, line));
            continue;
        }
        let key = key(
            text,
            &[],
            statement
                .get(brackets..statement.len() - brackets)
                .unwrap_or_default(),
        );
        if brackets == 2 && !lists.contains(&key) {
            lists.push(key.clone());
        }
        let listed = lists.iter().any(|list| key.starts_with(list));
        let next = Section {
            key,
            header: line,
            listed,
            entries: Vec::new(),
        };
        sections.push(std::mem::replace(&mut current, next));
    }
    sections.push(current);
    sections
}

fn entry(text: &str, table: &[String], tokens: &[Token], extent: Range<usize>) -> Option<Entry> {
    let equals = tokens
        .iter()
        .position(|token| token.kind() == TokenKind::Equals)?;
    let key = key(text, table, &tokens[..equals]);
    let value = &tokens[equals + 1..];
    let open = value.first()?;
    let inline = open.kind() == TokenKind::LeftCurlyBracket;
    let items = split(
        value.get(1..value.len() - 1).unwrap_or_default(),
        TokenKind::Comma,
    );
    let member = |(index, item): (usize, &&[Token])| {
        let Range { start, end } = span(item);
        let extent = match (index.checked_sub(1), items.get(1)) {
            (Some(previous), _) => span(items[previous]).end..end,
            (None, Some(next)) => start..span(next).start,
            (None, None) => open.span().end()..span(value).end - 1,
        };
        entry(text, &key, item, extent)
    };
    let members = items
        .iter()
        .enumerate()
        .filter(|_| inline)
        .filter_map(member)
        .collect();
    Some(Entry {
        extent,
        value: span(value),
        content_end: items
            .last()
            .map_or(open.span().end(), |item| span(item).end),
        inline,
        members,
        key,
    })
}

fn key(text: &str, table: &[String], tokens: &[Token]) -> Vec<String> {
    let parts = Key::parse(&text[span(tokens)]).unwrap_or_default();
    table
        .iter()
        .cloned()
        .chain(parts.iter().map(|part| part.get().to_owned()))
        .collect()
}

/// The pieces between the separators that are outside all brackets, less the line ends around them.
fn split(tokens: &[Token], separator: TokenKind) -> Vec<&[Token]> {
    let mut depth = 0_i32;
    let pieces = tokens.split(|token| {
        match token.kind() {
            TokenKind::LeftSquareBracket | TokenKind::LeftCurlyBracket => depth += 1,
            TokenKind::RightSquareBracket | TokenKind::RightCurlyBracket => depth -= 1,
            _ => {}
        }
        depth == 0 && token.kind() == separator
    });
    let content = |token: &Token| token.kind() != TokenKind::Newline;
    pieces
        .filter_map(|piece| {
            piece.get(piece.iter().position(content)?..=piece.iter().rposition(content)?)
        })
        .collect()
}

fn span(tokens: &[Token]) -> Range<usize> {
    match (tokens.first(), tokens.last()) {
        (Some(first), Some(last)) => first.span().start()..last.span().end(),
        _ => 0..0,
    }
}
