//! Finds the paths of images in a typed message, as they are typed or as a terminal writes a dropped file.

use std::fs::File;
use std::io::Read;
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use ruminate_models::vision::ImageFile;

use super::screen::Screen;
use crate::{Image, Message};

const EXTENSIONS: [&str; 5] = [".png", ".jpg", ".jpeg", ".webp", ".gif"];
const QUOTES: [char; 3] = ['"', '\'', '`'];
/// A path is looked for over this many words at most.
const MAX_WORDS: usize = 16;

/// The message, with each path of an image file replaced by that image.
pub fn message_with_images(text: &str, sees_images: bool, screen: &Screen) -> Result<Message> {
    let mut message = Message::user("");
    let mut rest = text;
    while let Some((place, path)) = first_image_path(rest) {
        if !sees_images {
            screen.warn(&format!("{} is not attached, as this model reads text only", path.display()))?;
            break;
        }
        message = message.with_text(rest[..place.start].trim_end()).with_image(read(&path)?);
        screen.note(&format!("attached {}", path.display()))?;
        rest = rest[place.end..].trim_start();
    }
    Ok(message.with_text(rest))
}

fn read(path: &Path) -> Result<Image> {
    let name = path.display().to_string();
    // One byte over the limit is enough for the image to be refused.
    let mut bytes = Vec::new();
    let read =
        File::open(path).and_then(|file| file.take(ImageFile::MAX_BYTES as u64 + 1).read_to_end(&mut bytes));
    read.with_context(|| format!("cannot read {name}"))?;
    Ok(Image::new(&name, bytes)?)
}

/// The first words that name an image file which exists, with any quotes around them.
fn first_image_path(text: &str) -> Option<(Range<usize>, PathBuf)> {
    let mut starts = Vec::new();
    let mut start = 0;
    for word in text.split_inclusive(char::is_whitespace) {
        let word_start = start;
        starts.push(word_start);
        start += word.len();
        let word = word.trim_end().trim_end_matches(['?', '!', '.', ',', ':', ';']);
        let lowercase = word.trim_end_matches(QUOTES).to_lowercase();
        if !EXTENSIONS.iter().any(|extension| lowercase.ends_with(extension)) {
            continue;
        }
        let places = starts[starts.len().saturating_sub(MAX_WORDS)..]
            .iter()
            .map(|&from| from..word_start + word.len());
        let mut paths = places.map(|place| (place.clone(), path_of(&text[place])));
        if let Some(found) = paths.find(|(_, path)| path.is_file()) {
            return Some(found);
        }
    }
    None
}

fn path_of(written: &str) -> PathBuf {
    let mut path = written.trim_matches(QUOTES).to_owned();
    if cfg!(unix) && !written.starts_with(QUOTES) {
        path.retain(|letter| letter != '\\');
    }
    shellexpand::tilde(&path).into_owned().into()
}
