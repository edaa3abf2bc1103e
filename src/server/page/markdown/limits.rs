//! What is too costly to parse, as far as it must be known beforehand.

const MAX_BYTES: usize = 256 << 10;
pub const MAX_DEPTH: usize = 32;
/// The parser walks all open quotes and lists at each later line. This leaves room for a rule of spaced dashes.
const MAX_MARKERS: usize = 4 * MAX_DEPTH;
/// What any text may grow by, however short it is.
pub const ALLOWANCE: usize = 4 << 10;

pub fn may_parse(text: &str) -> bool {
    text.len() <= MAX_BYTES
        && max_table_cells(text) <= text.len() + ALLOWANCE
        && text.split(['\n', '\r']).all(|line| container_markers(line) <= MAX_MARKERS)
}

/// How many quotes and list items a line may open.
fn container_markers(line: &str) -> usize {
    let mut markers = 0;
    for word in line.split_whitespace() {
        let rest = word.trim_start_matches('>');
        markers += word.len() - rest.len();
        match rest.trim_start_matches(|letter: char| letter.is_ascii_digit()) {
            "-" | "+" | "*" | "." | ")" => markers += 1,
            _ if rest.is_empty() => {}
            _ => break,
        }
    }
    markers
}

/// An upper bound on the cells, needed beforehand: the parser pads every row to its table's width before it gives the
/// first event. Each line counts as a row, from anything that could be a delimiter row until a blank line.
fn max_table_cells(text: &str) -> usize {
    let could_be_delimiter = |row: &str| {
        row.contains('-') && row.chars().all(|letter| letter.is_whitespace() || "|-:>".contains(letter))
    };
    let mut cells = 0;
    let mut width = 0;
    for line in text.lines() {
        if line.trim_matches([' ', '\t', '\r']).is_empty() {
            width = 0;
        }
        for row in line.split('\r') {
            if could_be_delimiter(row) {
                width = width.max(row.matches('|').count() + 1);
            }
            cells += width;
        }
    }
    cells
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_markers_that_start_a_line_count() {
        for (line, markers) in [(">>> >a > b", 4), ("\t- 12. >* 3) a - b", 5), ("1 2 3 - 4", 0), ("-----", 0)]
        {
            assert_eq!(container_markers(line), markers, "{line}");
        }
    }
}
