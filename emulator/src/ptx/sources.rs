//! Where each instruction came from, by the `.loc` lines before it.

use std::collections::HashMap;
use std::iter;
use std::sync::Arc;

/// The path of each `.file` number.
pub type Files = HashMap<u32, String>;

struct Location {
    file: u32,
    line: u32,
    inlined_at: Option<usize>,
}

pub struct Sources {
    files: Arc<Files>,
    locations: Vec<Location>,
    /// The latest location at each file, line and column, which is the one that `inlined_at` means.
    latest: HashMap<[u32; 3], usize>,
    current: Option<usize>,
    /// Each instruction's text and location.
    sites: Vec<(String, Option<usize>)>,
}

impl Sources {
    pub(super) fn new(files: Arc<Files>) -> Self {
        Self { files, locations: Vec::new(), latest: HashMap::new(), current: None, sites: Vec::new() }
    }

    /// Takes the text after `.loc`, such as `2 8 34, function_name $L__info_string1, inlined_at 1 12 3`.
    pub(super) fn move_to(&mut self, directive: &str) {
        let caller = directive.split_once("inlined_at").and_then(|(_, caller)| position(caller));
        let inlined_at = caller.map(|caller| match self.latest.get(&caller) {
            Some(index) => *index,
            None => self.add_location(caller, None),
        });
        self.current = position(directive).map(|position| self.add_location(position, inlined_at));
    }

    pub(super) fn add_instruction(&mut self, text: &str) {
        self.sites.push((text.to_owned(), self.current));
    }

    fn add_location(&mut self, position: [u32; 3], inlined_at: Option<usize>) -> usize {
        let [file, line, _] = position;
        self.latest.insert(position, self.locations.len());
        self.locations.push(Location { file, line, inlined_at });
        self.locations.len() - 1
    }

    pub fn text(&self, site: usize) -> String {
        self.sites[site].0.split_whitespace().collect::<Vec<_>>().join(" ")
    }

    /// The `path:line` of an instruction, and then of each call that it was inlined at.
    pub fn chain(&self, site: usize) -> Vec<String> {
        let indices = iter::successors(self.sites[site].1, |index| self.locations[*index].inlined_at);
        let place = |index: usize| {
            let Location { file, line, .. } = self.locations[index];
            format!("{}:{line}", self.files.get(&file).map_or("?", String::as_str))
        };
        indices.map(place).collect()
    }

    /// Whether a place in the chain ends with `file:line`, taking whole names only.
    pub fn passes_through(&self, site: usize, place: &str) -> bool {
        let matches = |full: &String| {
            full.strip_suffix(place).is_some_and(|folder| folder.is_empty() || folder.ends_with('/'))
        };
        self.chain(site).iter().any(matches)
    }

    /// For a fault's message.
    pub fn describe(&self, site: usize) -> String {
        let chain = self.chain(site);
        let places: Vec<_> = chain.iter().filter_map(|place| place.rsplit('/').next()).collect();
        format!("{} `{}`", places.join(" < "), self.text(site)).trim_start().to_owned()
    }
}

fn position(text: &str) -> Option<[u32; 3]> {
    let mut numbers =
        text.split([' ', '\t', ',']).filter(|word| !word.is_empty()).map(|word| word.parse().ok());
    Some([numbers.next()??, numbers.next()??, numbers.next()??])
}
