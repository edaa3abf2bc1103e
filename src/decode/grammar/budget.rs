//! Bounds the size of a grammar while it is written, as llguidance cannot be interrupted once it compiles.

/// The most properties of one object.
const MAX_PROPERTIES: usize = 2_000;
/// The most bytes of all the rules for one request.
const MAX_BYTES: usize = 4 << 20;

/// What is wrong with a schema, and how to mend it.
pub type SchemaProblem = String;

/// What writing a grammar has used up, and what it has left out.
#[derive(Default)]
pub struct GrammarBudget {
    bytes: usize,
    /// Whether the grammar admits values that a schema does not.
    pub is_loose: bool,
    /// The first bounds that nothing lies between. llguidance says only which property they spoil.
    pub contradiction: Option<String>,
}

impl GrammarBudget {
    pub fn spend(&mut self, bytes: usize) -> Result<(), SchemaProblem> {
        self.bytes += bytes;
        if self.bytes > MAX_BYTES {
            return Err("it is too large; give it fewer `properties`, `pattern`s and subschemas".into());
        }
        Ok(())
    }

    /// The time to compile an object grows with the square of its properties.
    pub fn spend_on_object(&mut self, properties: usize) -> Result<(), SchemaProblem> {
        check_width(properties)?;
        self.spend(properties * properties * 3 / 4)
    }

    /// A pattern takes far longer to compile than its length says, and a Unicode class most of all.
    pub fn spend_on_pattern(&mut self, pattern: &str) -> Result<(), SchemaProblem> {
        let classes = pattern.matches("\\p").count() + pattern.matches("\\P").count();
        self.spend(16 * pattern.len() + 8192 * classes)
    }
}

pub fn check_width(properties: usize) -> Result<(), SchemaProblem> {
    if properties > MAX_PROPERTIES {
        return Err(format!("an object has {properties} `properties`; keep it to {MAX_PROPERTIES}"));
    }
    Ok(())
}
