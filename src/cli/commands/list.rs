//! `ruminate list`: the models in the hub's cache, and the quantised copies.

use std::io::{Write, stdout};

use anyhow::Result;
use indicatif::DecimalBytes;

use crate::cli::shared::terminal::{printable, table};

pub fn run() -> Result<()> {
    let models = ruminate_models::list_stored();
    if models.is_empty() {
        eprintln!("no model has been downloaded; try `ruminate pull glm-4.7-flash`");
        return Ok(());
    }
    let mut table = table(["model", "size", "state"]);
    for model in models {
        let state = match (model.is_whole, model.is_damaged) {
            (false, _) => "unfinished",
            (true, true) => "damaged; pull it again",
            (true, false) if model.is_quantized_copy() => "quantised copy",
            (true, false) => "ready",
        };
        table.add_row([printable(&model.name), DecimalBytes(model.bytes).to_string(), state.to_owned()]);
    }
    Ok(writeln!(stdout(), "{table}")?)
}
