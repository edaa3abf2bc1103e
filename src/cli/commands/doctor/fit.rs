//! Where a model's parts would go on this machine, from its headers alone.

use std::fmt::Write;
use std::ops::Range;

use anyhow::Result;
use ruminate_kernels::PAGE_TOKENS;
use ruminate_models::Outline;
use ruminate_models::plan::{Machine, Mapped, Place, Plan, Sizes, gigabytes};

use crate::cli::shared::terminal::table;
use crate::sizing::{self, Memory};
use crate::{Draft, Options, drafts};

/// Fails as loading the model with these options would, if it does not fit.
pub fn describe(model: &str, options: &Options) -> Result<String> {
    let backend = options.backend()?;
    let machine = ruminate_models::machine(&backend)?;
    let mut outline = Outline::read(model, &machine, drafts::layer_use(options.draft))?;
    sizing::check(options, outline.max_positions())?;
    let load = options.for_loading();
    if options.draft == Draft::Auto && load.plan(&outline, &backend, &machine).is_err() {
        outline.count_draft_layer(false);
    }
    let plan = load.plan(&outline, &backend, &machine)?;
    let sizes = load.sizes(&outline, &backend);
    let cache = sizing::choose_among(options, outline.max_positions(), memories(&plan, &sizes, &machine))?;

    let mut text = format!(
        "{model}: {} of weights in {} layers, and {:.1} KB of cache a token\n\n{}\n\n{}\n\n",
        gigabytes(sizes.weights()),
        sizes.layers.len(),
        sizes.token() as f64 / 1e3,
        layer_table(&plan, &sizes, &machine),
        device_table(&plan, &sizes, &machine, &cache)
    );
    if sizes.state() > 0 {
        let slot = sizes.state() as f64 / 1e6;
        let slots = cache.state_slots;
        write!(text, "a recurrent state takes {slot:.1} MB, and the cache has room for {slots}\n\n")?;
    }
    match plan.mapped {
        Mapped::Nothing => write!(text, "it fits")?,
        Mapped::Experts => write!(text, "it runs slowly, reading experts from its file as needed")?,
        Mapped::Everything => write!(text, "it runs slowly, reading all weights from its file as needed")?,
    }
    write!(text, ", with a context of about {} tokens", cache.context_length)?;
    Ok(text)
}

/// What each device with layers will have free once the weights are loaded.
fn memories(plan: &Plan, sizes: &Sizes, machine: &Machine) -> Vec<Memory> {
    let memory = |run: &[Place]| {
        let device = run[0].attention;
        let card = device.map(|card| &machine.cards[card]);
        let free = card.map_or(machine.host, |card| card.free).saturating_sub(plan.resident(sizes, device));
        let is_dedicated = card.is_some_and(|card| !card.shares_host_memory);
        let usage = plan.usage(sizes, device);
        Memory::new(free as usize, is_dedicated, usage.token as usize * PAGE_TOKENS, usage.state as usize)
    };
    plan.layers.chunk_by(|one, next| one.attention == next.attention).map(memory).collect()
}

fn layer_table(plan: &Plan, sizes: &Sizes, machine: &Machine) -> comfy_table::Table {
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
            device => device_name(machine, device),
        };
        table.add_row([&*layer_range(&run), device_name(machine, place.attention), experts]);
    }
    table
}

fn device_table(plan: &Plan, sizes: &Sizes, machine: &Machine, cache: &sizing::Sizes) -> comfy_table::Table {
    let mut table = table(["device", "free", "weights", "full cache"]);
    let cards = machine.cards.iter().enumerate().map(|(index, card)| (Some(index), card.free));
    for (device, free) in cards.chain([(None, machine.host)]) {
        let usage = plan.usage(sizes, device);
        let full =
            (cache.cache_pages * PAGE_TOKENS) as u64 * usage.token + cache.state_slots as u64 * usage.state;
        let [free, weights, full] = [free, usage.weights, full].map(gigabytes);
        table.add_row([device_name(machine, device), &free, &weights, &full]);
    }
    table
}

fn device_name(machine: &Machine, device: Option<usize>) -> &str {
    device.map_or("host", |card| &machine.cards[card].name)
}

fn layer_range(layers: &Range<usize>) -> String {
    if layers.len() == 1 {
        layers.start.to_string()
    } else {
        format!("{} to {}", layers.start, layers.end - 1)
    }
}
