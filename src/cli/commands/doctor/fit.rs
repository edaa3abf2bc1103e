//! Where a model's parts would go on this machine, from its headers alone.

use std::fmt::Write;
use std::ops::Range;

use anyhow::Result;
use ruminate_kernels::PAGE_TOKENS;
use ruminate_models::ModelSummary;
use ruminate_models::placement::{
    CacheSize, LayerPlacement, MachineMemory, MappedWeights, ModelSizes, Placement, gigabytes,
};

use crate::cli::shared::terminal::table;
use crate::runtime::{drafts, sizing, vision};
use crate::{Draft, Options};

/// Fails as loading the model with these options would, if it does not fit.
pub fn describe(model: &str, options: &Options) -> Result<String> {
    let backend = options.backend()?;
    let every_gpu = backend.with_every_gpu();
    let machine = ruminate_models::machine_memory(&every_gpu)?;
    let mut summary =
        ModelSummary::read(model, &machine, drafts::layer_use(options.draft), options.for_vision())?;
    sizing::check(options, summary.max_positions())?;
    let load = options.for_loading();
    if options.draft == Draft::Auto && load.place(&summary, &every_gpu, &machine).is_err() {
        summary.set_draft_layer_loaded(false);
    }
    let backend = load.choose_devices(&summary, &backend)?;
    let machine = ruminate_models::machine_memory(&backend)?;
    let placement = load.place(&summary, &backend, &machine)?;
    let sizes = load.sizes(&summary, &backend);
    let budgets = placement.cache_budgets(&sizes, &machine);
    let (cache, tower) = vision::size_cache_beside_tower(
        options,
        summary.max_positions(),
        budgets,
        &backend,
        summary.tower_bytes,
    )?;

    let mut text = format!(
        "{model}: {} of weights in {} layers, and {:.1} KB of cache a token\n\n{}\n\n{}\n\n",
        gigabytes(sizes.weights()),
        sizes.layers.len(),
        sizes.token_bytes() as f64 / 1e3,
        layer_table(&placement, &sizes, &machine),
        device_table(&placement, &sizes, &machine, &cache)
    );
    if sizes.state_bytes() > 0 {
        let slot = sizes.state_bytes() as f64 / 1e6;
        let slots = cache.state_slots;
        write!(text, "a recurrent state takes {slot:.1} MB, and the cache has room for {slots}\n\n")?;
    }
    if summary.tower_bytes > 0 {
        let size = gigabytes(summary.tower_bytes);
        write!(text, "its vision tower takes {size} more on {}, from the first image on\n\n", tower.backend)?;
    }
    match placement.mapped {
        MappedWeights::Nothing => write!(text, "it fits")?,
        MappedWeights::Experts => write!(text, "it runs slowly, reading experts from its file as needed")?,
        MappedWeights::Everything => {
            write!(text, "it runs slowly, reading all weights from its file as needed")?
        }
    }
    write!(text, ", with a context of about {} tokens", cache.context_length)?;
    Ok(text)
}

fn layer_table(placement: &Placement, sizes: &ModelSizes, machine: &MachineMemory) -> comfy_table::Table {
    let mut table = table(["layers", "attention and cache", "experts"]);
    // A dense layer has no experts to place.
    let places = placement.layers.iter().zip(&sizes.layers);
    let places: Vec<(LayerPlacement, bool)> =
        places.map(|(&place, layer)| (place, layer.experts > 0)).collect();
    let mut run = 0..0;
    for alike in places.chunk_by(|a, b| a == b) {
        let (place, has_experts) = alike[0];
        run = run.end..run.end + alike.len();
        let experts = match place.experts {
            _ if !has_experts => "none",
            None if placement.mapped != MappedWeights::Nothing => "file",
            device => device_name(machine, device),
        };
        table.add_row([&*layer_range(&run), device_name(machine, place.attention), experts]);
    }
    table
}

fn device_table(
    placement: &Placement,
    sizes: &ModelSizes,
    machine: &MachineMemory,
    cache: &CacheSize,
) -> comfy_table::Table {
    let mut table = table(["device", "free", "weights", "full cache"]);
    let cards = machine.cards.iter().enumerate().map(|(index, card)| (Some(index), card.free));
    for (device, free) in cards.chain([(None, machine.host)]) {
        let usage = placement.usage(sizes, device);
        let full = (cache.cache_pages * PAGE_TOKENS) as u64 * usage.token_bytes
            + cache.state_slots as u64 * usage.state_bytes;
        let [free, weights, full] = [free, usage.weights, full].map(gigabytes);
        table.add_row([device_name(machine, device), &free, &weights, &full]);
    }
    table
}

fn device_name(machine: &MachineMemory, device: Option<usize>) -> &str {
    device.map_or("host", |card| &machine.cards[card].name)
}

fn layer_range(layers: &Range<usize>) -> String {
    if layers.len() == 1 {
        layers.start.to_string()
    } else {
        format!("{} to {}", layers.start, layers.end - 1)
    }
}
