//! Reads the command and the environment of a systemd unit.

/// The command, as a service would get its words: without quotes, and with the unit's own variables
/// expanded.
pub(super) fn arguments(unit: &str) -> Vec<String> {
    let environment = environment(unit);
    let expand = |word: String| {
        (environment.iter()).fold(word, |word, (name, value)| {
            match word == format!("${name}") {
                true => value.clone(),
                false => word.replace(&format!("${{{name}}}"), value),
            }
        })
    };
    let command = exec_start(unit).unwrap_or_default();
    unquoted(&command).map(expand).collect()
}

/// The variables that the unit sets, the last assignment first.
pub(super) fn environment(unit: &str) -> Vec<(String, String)> {
    let lines = service_values(unit, "Environment");
    let variables = lines
        .iter()
        .flat_map(|line| unquoted(line))
        .filter_map(|assignment| {
            let (name, value) = assignment.split_once('=')?;
            Some((name.to_owned(), value.to_owned()))
        });
    variables.rev().collect()
}

fn unquoted(line: &str) -> impl DoubleEndedIterator<Item = String> {
    (words(line).into_iter()).map(|word| word.replace(['"', '\''], ""))
}

pub(super) fn exec_start(unit: &str) -> Option<String> {
    service_values(unit, "ExecStart").pop()
}

/// The values of a key in `[Service]`, by the rules of systemd.syntax(7). An empty value resets
/// the list.
fn service_values(unit: &str, key: &str) -> Vec<String> {
    let (mut in_service, mut joined, mut found) = (false, String::new(), Vec::new());
    let lines = unit.trim_start_matches('\u{feff}').lines().map(str::trim);
    // The empty line ends a continuation that the file leaves open.
    for line in lines
        .filter(|line| !line.starts_with(['#', ';']))
        .chain([""])
    {
        let backslashes = line.len() - line.trim_end_matches('\\').len();
        if backslashes % 2 == 1 {
            joined += &line[..line.len() - 1];
            joined.push(' ');
            continue;
        }
        let line = std::mem::take(&mut joined) + line;
        if line.starts_with('[') {
            in_service = line.trim() == "[Service]";
        } else if let Some((name, value)) = line.split_once('=')
            && in_service
            && name.trim() == key
        {
            match value.trim() {
                "" => found.clear(),
                value => found.push(value.to_owned()),
            }
        }
    }
    found
}

/// The words of a command line as they are written, with their quotes and escapes.
pub(super) fn words(line: &str) -> Vec<&str> {
    let (mut quote, mut is_escaped) = (None, false);
    let is_separator = |c: char| {
        match c {
            _ if is_escaped => is_escaped = false,
            '\\' => is_escaped = true,
            '"' | '\'' if quote.is_none() => quote = Some(c),
            _ if quote == Some(c) => quote = None,
            _ => return quote.is_none() && matches!(c, ' ' | '\t'),
        }
        false
    };
    (line.split(is_separator).filter(|word| !word.is_empty())).collect()
}
