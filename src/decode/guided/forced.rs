//! Finds the text that a grammar leaves as the only way on, which is then verified as a draft.
//!
//! The search walks a copy of the grammar's state, an atom at a time: a byte or a marker. llguidance's own
//! search has no bound within a long literal, and would end at each newline that may stand between two tags.

use llguidance::Matcher;

use crate::decode::Vocabulary;

/// This many atoms cover a call's tags and one key. The next walk goes on from there.
const MAX_ATOMS: usize = 96;

/// The forced text, spelled as the tokenizer would spell it.
pub fn continuation(matcher: &mut Matcher, vocabulary: &Vocabulary) -> Vec<u32> {
    // Most tokens leave a choice, and need no copy.
    let Some(first) = only_atom(matcher, vocabulary) else { return Vec::new() };
    let mut matcher = matcher.clone();
    let follow = |&atom: &u32| {
        matcher.consume_token(atom).ok()?;
        only_atom(&mut matcher, vocabulary)
    };
    let atoms: Vec<u32> = std::iter::successors(Some(first), follow).take(MAX_ATOMS).collect();
    let is_marker = |token: &u32| vocabulary.markers.contains_key(token);
    let mut tokens = Vec::new();
    for run in atoms.chunk_by(|a, b| is_marker(a) == is_marker(b)) {
        if is_marker(&run[0]) {
            tokens.extend(run);
            continue;
        }
        let bytes: Vec<u8> = run.iter().flat_map(|&atom| vocabulary.bytes(atom)).copied().collect();
        let spell = |text| vocabulary.tokenizer.encode_plain(text).ok();
        let Some(spelled) = str::from_utf8(&bytes).ok().and_then(spell) else { return tokens };
        tokens.extend(spelled);
    }
    // Punctuation tends to share a token with what follows it, as in `":`.
    let is_open = |token: &mut u32| {
        !is_marker(token) && vocabulary.bytes(*token).last().is_some_and(u8::is_ascii_punctuation)
    };
    tokens.pop_if(is_open);
    tokens
}

/// The one atom that may come next, unless the reply may end. An optional newline before a tag is no choice.
fn only_atom(matcher: &mut Matcher, vocabulary: &Vocabulary) -> Option<u32> {
    if matcher.is_stopped() || matcher.is_accepting().ok()? {
        return None;
    }
    let is_allowed = |atom: &u32| matcher.validate_tokens(&[*atom]).is_ok_and(|count| count == 1);
    let allowed: Vec<u32> = vocabulary.atoms.iter().copied().filter(is_allowed).take(3).collect();
    let is_gap_before = |gap, tag| vocabulary.bytes(gap) == b"\n" && vocabulary.markers.contains_key(&tag);
    match allowed[..] {
        [only] => Some(only),
        [gap, tag] | [tag, gap] if is_gap_before(gap, tag) => Some(tag),
        _ => None,
    }
}
