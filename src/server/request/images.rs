//! Images on the wire, in the forms of all protocols.
//!
//! Invariant: an image comes only from the request's own bytes. No address is fetched, and no path opened.

use std::sync::LazyLock;

use data_encoding::{BASE64, Encoding};

use super::field::JsonField;
use crate::Image;
use crate::server::error::Result;

/// Base64 as clients write it: in lines, with or without padding, and in either alphabet.
static LOOSE_BASE64: LazyLock<Encoding> = LazyLock::new(|| {
    let mut specification = BASE64.specification();
    specification.padding = None;
    specification.check_trailing_bits = false;
    specification.ignore = "= \t\r\n".into();
    specification.translate.from = "-_".into();
    specification.translate.to = "+/".into();
    specification.encoding().expect("the specification is consistent")
});

/// The base64 of an image part, or `None` if the part only refers to a file.
pub fn data_of<'a>(part: &JsonField<'a>) -> Option<&'a str> {
    let value = part.value;
    let urls = [&value["image_url"]["url"], &value["image_url"], &value["source"]["url"], &value["image"]];
    let from_url = urls.into_iter().find_map(|url| url.as_str()).and_then(data_in_url);
    // The last is the form of MCP, which some agents pass on.
    from_url.or(value["source"]["data"].as_str()).or(value["data"].as_str())
}

fn data_in_url(url: &str) -> Option<&str> {
    let (scheme, rest) = url.trim_start().split_at_checked("data:".len())?;
    Some(rest.split_once(',').filter(|_| scheme.eq_ignore_ascii_case("data:"))?.1)
}

/// Errors about the image, now and when it is decoded, name the field.
pub fn decode(field: &JsonField, data: &str) -> Result<Image> {
    let not_base64 =
        |error| field.invalid(format_args!("is not valid base64 ({error}); send the whole file in that"));
    Ok(Image::new(field.path(), LOOSE_BASE64.decode(data.as_bytes()).map_err(not_base64)?)?)
}

/// Reads a field that is a data URL.
pub fn from_url(field: &JsonField) -> Result<Image> {
    let not_data =
        || field.invalid("must be a data URL, as this server fetches no address and opens no path");
    decode(field, data_in_url(field.required_text()?).ok_or_else(not_data)?)
}

pub fn to_url(image: &Image) -> String {
    format!("data:{};base64,{}", image.media_type(), BASE64.encode(image.bytes()))
}
