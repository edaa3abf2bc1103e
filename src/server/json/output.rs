//! Builds JSON from trees, and from parts that are already text.

use serde::ser::{Serialize, SerializeMap, Serializer};
use serde_json::Value;
use serde_json::value::RawValue;

/// JSON that is already text.
pub type RawJson = Box<RawValue>;

pub fn raw(value: &impl Serialize) -> RawJson {
    serde_json::value::to_raw_value(value).expect("every key is a string")
}

/// `base` with the keys of `more`.
pub fn merged(mut base: Value, more: Value) -> Value {
    if let (Value::Object(base), Value::Object(more)) = (&mut base, more) {
        base.extend(more);
    }
    base
}

/// The object `base`, with more keys whose values are already text.
pub fn extended(base: &Value, more: &[(&str, &RawValue)]) -> RawJson {
    struct Extended<'a>(&'a Value, &'a [(&'a str, &'a RawValue)]);

    impl Serialize for Extended<'_> {
        fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
            let mut map = serializer.serialize_map(None)?;
            for (key, value) in self.0.as_object().into_iter().flatten() {
                map.serialize_entry(key, value)?;
            }
            for (key, value) in self.1 {
                map.serialize_entry(key, value)?;
            }
            map.end()
        }
    }
    raw(&Extended(base, more))
}

pub fn without_nulls(mut object: Value) -> Value {
    if let Some(map) = object.as_object_mut() {
        map.retain(|_, value| !value.is_null());
    }
    object
}
