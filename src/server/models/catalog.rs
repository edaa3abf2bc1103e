//! The models that the operator listed, and which of them a request means.
//!
//! Invariant: a request's text is only ever compared with these names, so it can load nothing else.

use crate::server::settings::defaults;

#[derive(Clone)]
pub struct ListedModel {
    /// What is loaded: a path, a name on the hub, or `demo`.
    pub source: String,
    /// What the API calls it.
    pub name: String,
}

impl ListedModel {
    pub fn is_demo(&self) -> bool {
        self.source.eq_ignore_ascii_case("demo")
    }
}

#[derive(Clone)]
pub struct Catalog(Vec<ListedModel>);

impl Catalog {
    /// `names` go with the sources in order. A source without one is its own name.
    pub fn new(sources: &[String], names: &[String]) -> Result<Self, String> {
        let mut models: Vec<ListedModel> = Vec::new();
        for (index, source) in sources.iter().enumerate() {
            let name = names.get(index).unwrap_or(source);
            if models.iter().any(|earlier| earlier.name == *name) {
                return Err(format!(
                    "two models are called {name:?}; leave one out, or give each a `--model-name`"
                ));
            }
            models.push(ListedModel { source: source.clone(), name: name.clone() });
        }
        Ok(Self(models))
    }

    /// Takes a model's name, its source or its short name, with or without a mode after it.
    pub fn pick(&self, asked: &str) -> Option<usize> {
        let asked = asked.trim();
        let without_mode = asked.rsplit_once(':').filter(|(_, mode)| defaults::mode(mode).is_ok());
        let asked = without_mode.map_or(asked, |(name, _)| name);
        let only = |is_meant: &dyn Fn(&ListedModel) -> bool| {
            let mut meant = (0..self.len()).filter(|&index| is_meant(&self[index]));
            meant.next().filter(|_| meant.next().is_none())
        };
        only(&|model| model.name == asked)
            .or_else(|| only(&|model| model.name.eq_ignore_ascii_case(asked)))
            .or_else(|| only(&|model| model.source.eq_ignore_ascii_case(asked)))
            .or_else(|| only(&|model| short_name(&model.name).eq_ignore_ascii_case(asked)))
    }
}

impl std::ops::Deref for Catalog {
    type Target = [ListedModel];

    fn deref(&self) -> &[ListedModel] {
        &self.0
    }
}

/// A name without the slashes, brackets and braces that agents read as syntax.
pub fn short_name(name: &str) -> String {
    let last = name.rsplit(['/', '\\']).find(|part| !part.is_empty()).unwrap_or("model");
    last.replace(|letter: char| !letter.is_ascii_alphanumeric() && !"._:".contains(letter), "-")
}
