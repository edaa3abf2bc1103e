//! What every rewrite of a schema into a document that stands alone has in common: the target of each `$ref`
//! is copied once into `$defs`, and the nesting is bounded.

use std::collections::HashMap;

use serde_json::Value;

use super::resolver::{Resolver, named_types};

/// The deepest nesting, counting each subschema and `$ref` on the way. llguidance and the validator recurse.
const MAX_DEPTH: usize = 256;

/// The `$defs` of a copy that is being made, and how deep the copying has gone.
pub struct Definitions<'a> {
    resolver: Resolver<'a>,
    /// The copy of each `$ref`'s target, which is null while it is being made.
    copies: Vec<Value>,
    /// The index in `copies` of each target.
    numbers: HashMap<*const Value, usize>,
    depth: usize,
}

impl<'a> Definitions<'a> {
    pub fn new(resolver: Resolver<'a>) -> Self {
        Self { resolver, copies: Vec::new(), numbers: HashMap::new(), depth: 0 }
    }

    /// Goes into a subschema, unless that is too deep.
    pub fn descend(&mut self) -> Result<(), String> {
        self.depth += 1;
        if self.depth > MAX_DEPTH {
            return Err(format!("its subschemas and `$ref`s nest more than {MAX_DEPTH} deep; flatten it"));
        }
        Ok(())
    }

    pub fn ascend(&mut self) {
        self.depth -= 1;
    }

    /// Whether the reference leads back to a schema that is still being copied.
    pub fn is_recursive(&self, reference: &Value) -> bool {
        let Some(target) = self.resolver.follow(reference) else { return false };
        let number = self.numbers.get(&std::ptr::from_ref(target));
        number.is_some_and(|&number| self.copies[number].is_null())
    }

    /// The value of the document's `$defs`.
    pub fn into_json(self) -> Value {
        self.copies.into_iter().enumerate().map(|(number, copy)| (number.to_string(), copy)).collect()
    }
}

/// Rewrites schemas for one consumer. An error says what is wrong with the schema.
pub trait CopySchema<'a> {
    fn definitions(&mut self) -> &mut Definitions<'a>;

    fn copy(&mut self, schema: &'a Value) -> Result<Value, String>;

    /// The `$ref` to the copy of this reference's target, or `None` if the target is not in the document.
    fn copy_reference(&mut self, reference: &Value) -> Result<Option<Value>, String> {
        let definitions = self.definitions();
        let Some(target) = definitions.resolver.follow(reference) else { return Ok(None) };
        let next = definitions.copies.len();
        let number = *definitions.numbers.entry(target).or_insert(next);
        if number == next {
            definitions.copies.push(Value::Null);
            let copy = self.copy(target)?;
            self.definitions().copies[number] = copy;
        }
        Ok(Some(format!("#/$defs/{number}").into()))
    }
}

/// A schema's `type` in its standard spelling, or `None` if it names no known type.
pub fn copy_type(schema: &Value) -> Option<Value> {
    let names: Vec<_> = named_types(schema).into_iter().map(|(name, _)| name).collect();
    (!names.is_empty()).then(|| names.into())
}
