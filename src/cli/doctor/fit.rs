//! Where a model's parts would go on this machine, from its headers alone.

use std::fmt::Write;
use std::ops::Range;

use anyhow::Result;
use ruminate_models::Outline;
use ruminate_models::plan::{LEAST_STATE_SLOTS, Machine, Mapped, Place, Plan, Sizes, gigabytes};

use crate::cli::terminal::table;
use crate::{Options, sizing};

/// Fails as loading the model with these options would, if it does not fit.
pub fn describe(model: &str, options: &Options) -> Result<String> {
    let backend = options.backend()?;
    let machine = ruminate_models::machine(&backend)?;
    let outline = Outline::read(model, &machine)?;
    sizing::check(options, outline.max_positions())?;
    let load = options.for_loading();
    let plan = load.plan(&outline, &backend, &machine)?;
    let sizes = load.sizes(&outline, &backend);
    let tokens = options.cache_tokens.map_or(plan.cache_tokens, |tokens| tokens as u64);
    let context = options.context_length.map_or(sizes.positions.min(tokens), |tokens| tokens as u64);

    let mut text = format!(
        "{model}: {} of weights in {} layers, and {:.1} KB of cache a token\n\n{}\n\n{}\n\n",
        gigabytes(sizes.weights()),
        sizes.layers.len(),
        sizes.token() as f64 / 1e3,
        layers(&plan, &sizes, &machine),
        devices(&plan, &sizes, &machine, tokens)
    );
    if sizes.state() > 0 {
        let slot = sizes.state() as f64 / 1e6;
        write!(
            text,
            "a recurrent state takes {slot:.1} MB, and the cache has room for {LEAST_STATE_SLOTS} or more\n\n"
        )?;
    }
    match plan.mapped {
        Mapped::Nothing => write!(text, "it fits")?,
        Mapped::Experts => write!(text, "it runs slowly, reading experts from its file as needed")?,
        Mapped::Everything => write!(text, "it runs slowly, reading all weights from its file as needed")?,
    }
    write!(text, ", with a context of about {context} tokens")?;
    Ok(text)
}

fn layers(plan: &Plan, sizes: &Sizes, machine: &Machine) -> comfy_table::Table {
    let mut table = table(["layers", "attention and cache", "experts"]);
    // A dense layer has no experts to place.
    let places = plan.layers.iter().zip(&sizes.layers);
    let places: Vec<(Place, bool)> = places.map(|(&place, layer)| (place, layer.experts > 0)).collect();
    let mut run = 0..0;
    for alike in places.chunk_by(|a, b| a == b) {
        let (place, has_experts) = alike[0];
        run = run.end..run.end + alike.len();
        let experts = match place.experts {
            _ if !has_experts => "none",
            None if plan.mapped != Mapped::Nothing => "file",
            device => name(machine, device),
        };
        table.add_row([&*span(&run), name(machine, place.attention), experts]);
    }
    table
}

fn devices(plan: &Plan, sizes: &Sizes, machine: &Machine, tokens: u64) -> comfy_table::Table {
    let mut table = table(["device", "free", "weights", "full cache"]);
    let cards = machine.cards.iter().enumerate().map(|(index, card)| (Some(index), card.free));
    for (device, free) in cards.chain([(None, machine.host)]) {
        let usage = plan.usage(sizes, device);
        let [free, weights, cache] = [free, usage.weights, usage.cache(tokens)].map(gigabytes);
        table.add_row([name(machine, device), &free, &weights, &cache]);
    }
    table
}

fn name(machine: &Machine, device: Option<usize>) -> &str {
    device.map_or("host", |card| &machine.cards[card].name)
}

fn span(layers: &Range<usize>) -> String {
    if layers.len() == 1 {
        layers.start.to_string()
    } else {
        format!("{} to {}", layers.start, layers.end - 1)
    }
}
