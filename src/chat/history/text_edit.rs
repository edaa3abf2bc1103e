//! Tells the model in few words how a long text has changed. The time taken is linear in the texts.

use std::collections::HashSet;

use crate::cache::common_prefix;

/// The model has seen a passage that is gone, so this many bytes of each end are enough to name it.
const QUOTED_BYTES: usize = 48;

/// A note on how `subject` differs now: empty if only in whitespace, and `None` if the new text is about as short.
pub fn describe_edit(subject: &str, old: &str, new: &str) -> Option<String> {
    let old_sentences = sentences(old);
    let new_sentences = sentences(new);
    let (old_part, new_part) = without_common_ends(&old_sentences, &new_sentences);
    let mut kept = common_sentences(old_part, new_part);
    // Sentences that have moved, or that come another number of times, count as rewritten.
    if !only(old_part, &kept).eq(only(new_part, &kept)) {
        kept.clear();
    }
    let gone: Vec<String> = passages(old_part, &kept).iter().map(|passage| shortened(passage)).collect();
    let added = passages(new_part, &kept);
    let mut parts = Vec::new();
    if !gone.is_empty() {
        parts.push(format!("This part of {subject} no longer applies:\n{}", gone.join("\n")));
    }
    if !added.is_empty() {
        parts.push(format!("This is now part of {subject}:\n{}", added.join("\n")));
    }
    let note = parts.join("\n\n");
    (2 * note.len() <= new.len()).then_some(note)
}

/// A text's lines and sentences, each with the whitespace after it.
fn sentences(text: &str) -> Vec<&str> {
    text.split_inclusive('\n').flat_map(|line| line.split_inclusive(". ")).collect()
}

fn without_common_ends<'a>(old: &'a [&'a str], new: &'a [&'a str]) -> (&'a [&'a str], &'a [&'a str]) {
    let start = common_prefix(old, new);
    let (old, new) = (&old[start..], &new[start..]);
    let end = old.iter().rev().zip(new.iter().rev()).take_while(|(old, new)| old == new).count();
    (&old[..old.len() - end], &new[..new.len() - end])
}

fn common_sentences<'a>(old: &[&'a str], new: &[&'a str]) -> HashSet<&'a str> {
    let old: HashSet<&str> = old.iter().map(|sentence| sentence.trim()).collect();
    new.iter().map(|sentence| sentence.trim()).filter(|text| !text.is_empty() && old.contains(text)).collect()
}

fn only<'a>(sentences: &'a [&str], kept: &'a HashSet<&str>) -> impl Iterator<Item = &'a str> {
    sentences.iter().map(|sentence| sentence.trim()).filter(|text| kept.contains(text))
}

/// The runs of sentences between those that are kept.
fn passages(sentences: &[&str], kept: &HashSet<&str>) -> Vec<String> {
    let runs = sentences.split(|sentence| kept.contains(sentence.trim()));
    runs.map(|run| run.concat().trim().to_owned()).filter(|passage| !passage.is_empty()).collect()
}

fn shortened(passage: &str) -> String {
    if passage.len() <= 3 * QUOTED_BYTES {
        return passage.to_owned();
    }
    let start = &passage[..passage.floor_char_boundary(QUOTED_BYTES)];
    let end = &passage[passage.ceil_char_boundary(passage.len() - QUOTED_BYTES)..];
    let start = start.rsplit_once(' ').map_or(start, |(words, _)| words);
    let end = end.split_once(' ').map_or(end, |(_, words)| words);
    format!("{start} [...] {end}")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rules(numbers: std::ops::Range<usize>) -> String {
        numbers.map(|number| format!("Follow rule {number}. ")).collect()
    }

    #[test]
    fn only_what_differs_is_told() {
        let text = |date, last| format!("{}\nDate: {date}\n{}{last}", rules(0..20), rules(20..40));
        assert_eq!(
            describe_edit("it", &text("Monday", ""), &text("Tuesday", "Be brief.")).unwrap(),
            "This part of it no longer applies:\nDate: Monday\n\nThis is now part of it:\nDate: Tuesday\nBe brief."
        );
        assert_eq!(describe_edit("it", &text("Monday", ""), &text("Monday", "\n\n")).unwrap(), "");
        assert_eq!(describe_edit("it", &rules(0..40), &rules(40..80)), None);
    }

    #[test]
    fn sentences_that_trade_places_are_told_again() {
        let text = |first, second| format!("{}\nAllowed:\n{first}\nForbidden:\n{second}\n", rules(0..40));
        let note = describe_edit("it", &text("read", "write"), &text("write", "read")).unwrap();
        assert!(note.ends_with("now part of it:\nwrite\nForbidden:\nread"), "{note}");
    }

    #[test]
    fn a_long_passage_that_is_gone_is_named_by_its_ends() {
        assert_eq!(
            describe_edit("it", &rules(0..90), &rules(0..40)).unwrap(),
            "This part of it no longer applies:\n\
             Follow rule 40. Follow rule 41. Follow rule 42. [...] Follow rule 87. Follow rule 88. Follow rule 89."
        );
    }
}
