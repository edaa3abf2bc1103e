//! The files that the results are written to.

use std::fs::{self, File};
use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::{chart, markdown};
use crate::cli::commands::bench::args::OutputFiles;
use crate::cli::commands::bench::report::Report;

type Writer = fn(&Report) -> Result<String>;

impl OutputFiles {
    /// A path that cannot be written fails now, and not after minutes of work. No file is left behind.
    pub fn check(&self, trace: Option<&Path>) -> Result<()> {
        let mut taken = Vec::from_iter(trace);
        let mut created = Vec::new();
        let checked = self.all().try_for_each(|(path, _)| {
            let is_new = path.symlink_metadata().is_err();
            File::options().append(true).create(true).open(path).with_context(|| cannot_write(path))?;
            created.extend(is_new.then_some(path));
            let is_same = |other: &&Path| same_file::is_same_file(path, other).unwrap_or(false);
            let is_taken = path.is_file() && taken.iter().any(is_same);
            ensure!(
                !is_taken,
                "{} is named twice, and would be overwritten; give each flag its own file",
                path.display()
            );
            taken.push(path);
            Ok(())
        });
        for path in created {
            _ = fs::remove_file(path);
        }
        checked
    }

    /// Tries every file, even after one has failed. Earlier results are not given up for none.
    pub fn write(&self, report: &Report) -> Result<()> {
        let wanted = self.all().filter(|(path, _)| !(report.is_empty() && path.exists()));
        let write = |(path, writer): (&Path, Writer)| {
            fs::write(path, writer(report)?).with_context(|| cannot_write(path))
        };
        wanted.map(write).fold(Ok(()), Result::and)
    }

    fn all(&self) -> impl Iterator<Item = (&Path, Writer)> {
        let files: [(_, Writer); 3] = [
            (&self.json, |report| Ok(serde_json::to_string_pretty(report)? + "\n")),
            (&self.markdown, |report| Ok(markdown::render(report))),
            (&self.svg, chart::draw),
        ];
        files.into_iter().filter_map(|(path, writer)| Some((path.as_deref()?, writer)))
    }
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write {}", path.display())
}
