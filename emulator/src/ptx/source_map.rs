//! Where each instruction came from, by the `.loc` lines before it.

use std::collections::HashMap;
use std::iter;
use std::sync::Arc;

/// The path of each `.file` number.
pub type FileTable = HashMap<u32, String>;

struct SourceLocation {
    file: u32,
    line: u32,
    inlined_at: Option<usize>,
}

pub struct SourceMap {
    files: Arc<FileTable>,
    locations: Vec<SourceLocation>,
    /// The latest location at each file, line and column, which is the one that `inlined_at` means.
    latest: HashMap<[u32; 3], usize>,
    current: Option<usize>,
    /// Each instruction's text and location.
    instructions: Vec<(String, Option<usize>)>,
}

impl SourceMap {
    pub(super) fn new(files: Arc<FileTable>) -> Self {
        Self { files, locations: Vec::new(), latest: HashMap::new(), current: None, instructions: Vec::new() }
    }

    /// Takes the text after `.loc`, such as `2 8 34, function_name $L__info_string1, inlined_at 1 12 3`.
    pub(super) fn read_loc(&mut self, directive: &str) {
        let caller = directive.split_once("inlined_at").and_then(|(_, caller)| position(caller));
        let inlined_at = caller.map(|caller| match self.latest.get(&caller) {
            Some(index) => *index,
            None => self.add_location(caller, None),
        });
        self.current = position(directive).map(|position| self.add_location(position, inlined_at));
    }

    pub(super) fn add_instruction(&mut self, text: &str) {
        self.instructions.push((text.to_owned(), self.current));
    }

    fn add_location(&mut self, position: [u32; 3], inlined_at: Option<usize>) -> usize {
        let [file, line, _] = position;
        self.latest.insert(position, self.locations.len());
        self.locations.push(SourceLocation { file, line, inlined_at });
        self.locations.len() - 1
    }

    fn text(&self, pc: usize) -> String {
        self.instructions[pc].0.split_whitespace().collect::<Vec<_>>().join(" ")
    }

    /// The `path:line` of an instruction, and then of each call that it was inlined at.
    pub fn chain(&self, pc: usize) -> Vec<String> {
        let indices = iter::successors(self.instructions[pc].1, |index| self.locations[*index].inlined_at);
        let source_line = |index: usize| {
            let SourceLocation { file, line, .. } = self.locations[index];
            format!("{}:{line}", self.files.get(&file).map_or("?", String::as_str))
        };
        indices.map(source_line).collect()
    }

    /// Whether an instruction's chain has a `file:line`. Only whole names of files and folders match.
    pub fn chain_contains(&self, pc: usize, source_line: &str) -> bool {
        let matches = |full: &String| {
            full.strip_suffix(source_line).is_some_and(|folder| folder.is_empty() || folder.ends_with('/'))
        };
        self.chain(pc).iter().any(matches)
    }

    /// An instruction's source lines and text, for a fault's message.
    pub fn describe(&self, pc: usize) -> String {
        let chain = self.chain(pc);
        let source_lines: Vec<_> =
            chain.iter().filter_map(|source_line| source_line.rsplit('/').next()).collect();
        format!("{} `{}`", source_lines.join(" < "), self.text(pc)).trim_start().to_owned()
    }
}

fn position(text: &str) -> Option<[u32; 3]> {
    let mut numbers =
        text.split([' ', '\t', ',']).filter(|word| !word.is_empty()).map(|word| word.parse().ok());
    Some([numbers.next()??, numbers.next()??, numbers.next()??])
}
