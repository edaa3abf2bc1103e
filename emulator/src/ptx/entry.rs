//! Parses one `.entry`: its parameters, its directives and its body.

use std::ops::Range;

use super::body::{BodyParser, KernelBody};
use super::module::PtxModule;
use super::text::{self, Declaration};
use crate::memory::PARAMETERS;

pub struct ParsedKernel<'a> {
    /// Where each parameter lies in the block of parameters.
    pub parameters: Vec<Range<usize>>,
    pub body: KernelBody<'a>,
    pub max_threads: u32,
    pub required_block: Option<[u32; 3]>,
}

impl<'a> ParsedKernel<'a> {
    /// `text` starts at the list of parameters.
    pub fn parse(module: &'a PtxModule, text: &'a str) -> Result<Self, String> {
        let (parameter_list, rest) = text[1..].split_once(')').ok_or("the parameter list does not end")?;
        let (directives, body) = rest.split_at(rest.find('{').ok_or("there is no body")?);

        let mut parser = BodyParser::new(module);
        let mut parameters = Vec::new();
        let mut end = 0usize;
        for declaration in text::split_list(parameter_list) {
            let parameter = Declaration::parse(declaration)?;
            let start = end.next_multiple_of(parameter.alignment);
            end = start + parameter.bytes;
            parameters.push(start..end);
            parser.define(parameter.name, PARAMETERS + start as u64);
        }
        Ok(Self {
            parameters,
            body: parser.parse(body)?,
            max_threads: dimensions(directives, ".maxntid").map_or(1024, |sizes| sizes.iter().product()),
            required_block: dimensions(directives, ".reqntid"),
        })
    }
}

/// The sizes after a directive such as `.maxntid 128, 1, 1`.
fn dimensions(directives: &str, name: &str) -> Option<[u32; 3]> {
    let (_, rest) = directives.split_once(name)?;
    let words = rest.split(|c: char| c == ',' || c.is_whitespace()).filter(|word| !word.is_empty());
    let mut sizes = [1; 3];
    for (size, value) in sizes.iter_mut().zip(words.map_while(|word| word.parse().ok())) {
        *size = value;
    }
    Some(sizes)
}
