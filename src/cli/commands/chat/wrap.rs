//! Breaks lines between words, in a text that arrives in pieces.

use console::measure_text_width;

const TAB_STOP: usize = 8;
const FENCES: [&str; 2] = ["```", "~~~"];

/// Holds back the last word until it is whole. Fenced code is left as it is, so that it can be copied.
pub struct WordWrap {
    width: usize,
    column: usize,
    /// The blanks between the last word that was written and `word`.
    gap: String,
    word: String,
    is_first_word: bool,
    is_in_code: bool,
}

impl WordWrap {
    pub fn new(width: usize) -> Self {
        Self {
            width,
            column: 0,
            gap: String::new(),
            word: String::new(),
            is_first_word: true,
            is_in_code: false,
        }
    }

    /// Returns what can be shown now.
    pub fn push(&mut self, text: &str) -> String {
        let mut shown = String::new();
        for letter in text.chars() {
            match letter {
                '\n' => {
                    self.write_word(&mut shown);
                    self.break_line(&mut shown);
                    self.is_first_word = true;
                }
                ' ' | '\t' => {
                    self.write_word(&mut shown);
                    self.gap.push(letter);
                }
                _ => {
                    // Chinese and Japanese have no spaces, and a line may break before any of their wide letters.
                    let is_wide = measure_text_width(letter.encode_utf8(&mut [0; 4])) > 1;
                    // Nor can a word be kept whole that is longer than a line.
                    if is_wide || self.word.len() > 4 * self.width {
                        self.write_word(&mut shown);
                    }
                    self.word.push(letter);
                }
            }
        }
        shown
    }

    /// Returns what was held back.
    pub fn finish(mut self) -> String {
        let mut shown = String::new();
        self.write_word(&mut shown);
        shown
    }

    fn write_word(&mut self, shown: &mut String) {
        if self.word.is_empty() {
            return;
        }
        let word = std::mem::take(&mut self.word);
        if std::mem::take(&mut self.is_first_word) && FENCES.iter().any(|fence| word.starts_with(fence)) {
            self.is_in_code = !self.is_in_code;
        }
        let after = |column: usize, blank| {
            if blank == '\t' { (column + 1).next_multiple_of(TAB_STOP) } else { column + 1 }
        };
        let width = measure_text_width(&word);
        let fits = self.gap.chars().fold(self.column, after) + width <= self.width;
        // The terminal breaks a word that is longer than a line, and it can then still be copied whole.
        if !fits && self.column > 0 && width <= self.width && !self.is_in_code {
            self.break_line(shown);
        }
        let end = self.gap.chars().fold(self.column, after) + width;
        self.column = if end > self.width { (end - 1) % self.width + 1 } else { end };
        shown.extend(self.gap.drain(..));
        shown.push_str(&word);
    }

    fn break_line(&mut self, shown: &mut String) {
        shown.push('\n');
        self.gap.clear();
        self.column = 0;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn wrapped(pieces: &[&str], width: usize) -> String {
        let mut wrap = WordWrap::new(width);
        let shown: String = pieces.iter().map(|piece| wrap.push(piece)).collect();
        shown + &wrap.finish()
    }

    #[test]
    fn lines_break_between_words_but_not_in_code() {
        for (text, expected) in [
            ("one two three four", "one two\nthree four"),
            ("a\n\n  b c", "a\n\n  b c"),
            ("see abcdefghijklm n", "see abcdefghijklm n"),
            ("一二三四五六七", "一二三四五\n六七"),
            ("```\none two three\n```\none two three", "```\none two three\n```\none two\nthree"),
        ] {
            assert_eq!(wrapped(&[text], 10), expected);
        }
    }

    #[test]
    fn any_cut_into_pieces_keeps_every_word_and_fits_the_width() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let words: Vec<String> = (0..30).map(|_| "é".repeat(rng.usize(1..12))).collect();
            let text = words.join(" ");
            let (head, tail) = text.split_at(text.floor_char_boundary(rng.usize(..text.len())));
            let shown = wrapped(&[head, tail], 12);
            assert_eq!(shown.split_whitespace().collect::<Vec<_>>(), words);
            assert!(shown.lines().all(|line| line.chars().count() <= 12), "{shown}");
        }
    }
}
