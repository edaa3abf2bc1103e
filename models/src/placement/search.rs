//! Finds a placement that fits.
//!
//! Consecutive layers go to each card in turn, with their cache. While they do not fit beside the target context,
//! the experts of one more leading layer move to the host. What the host cannot hold stays in its file.
//! In unified memory that would free nothing, so experts move only if the user says so.

use ruminate_kernels::PAGE_TOKENS;

use super::assignment::{LayerPlacement, MappedWeights, Placement};
use super::cache_size::{CacheOptions, TARGET_CONTEXT_TOKENS, size_cache};
use super::machine::{MachineMemory, gigabytes};
use super::sizes::{MIN_STATE_SLOTS, ModelSizes};

/// A smaller cache than this is not worth running, unless it was asked for.
const MIN_TOKENS: u64 = 2048;
const PAGE: u64 = PAGE_TOKENS as u64;

/// What the flags ask for.
#[derive(Clone, Copy, Debug, Default)]
pub struct PlacementOptions {
    /// The experts of at least this many leading layers stay on the host.
    pub cpu_moe: usize,
    /// The cache holds at least this many tokens.
    pub tokens: Option<u64>,
    /// Whether to spread over every card, or to take only those that are needed.
    pub uses_all_cards: bool,
}

/// The error says what does not fit.
pub fn try_place(
    sizes: &ModelSizes,
    machine: &MachineMemory,
    options: PlacementOptions,
) -> Result<Placement, String> {
    let tokens = round_up_to_page(options.tokens.unwrap_or(sizes.positions.min(MIN_TOKENS)));
    if machine.cards.is_empty() {
        place_on_host(sizes, machine, tokens)
    } else {
        place_on_cards(sizes, machine, options, tokens)
    }
}

/// Whether the cards hold the target context, and all the weights that the options allow on them.
pub fn fits_on_cards(sizes: &ModelSizes, machine: &MachineMemory, options: PlacementOptions) -> bool {
    let cards: Vec<usize> = (0..machine.cards.len()).collect();
    fill_cards(sizes, machine, &cards, options.cpu_moe, target_tokens(sizes, options)).is_some()
}

fn target_tokens(sizes: &ModelSizes, options: PlacementOptions) -> u64 {
    round_up_to_page(options.tokens.unwrap_or(sizes.positions.min(TARGET_CONTEXT_TOKENS)))
}

fn place_on_host(sizes: &ModelSizes, machine: &MachineMemory, min_tokens: u64) -> Result<Placement, String> {
    let cache = sizes.cache(min_tokens);
    if cache > machine.host {
        let free = gigabytes(machine.host);
        return Err(format!("a cache of {min_tokens} tokens needs {}, but {free} is free", gigabytes(cache)));
    }
    let room = machine.room_on_host().min(machine.host - cache);
    let mapped = if sizes.weights() <= room {
        MappedWeights::Nothing
    } else if sizes.is_converted {
        return Err(host_shortage(sizes.weights(), room));
    } else if sizes.without_experts() <= room / 2 {
        // Every token uses the non-expert weights. The other half of the memory caches recent experts.
        MappedWeights::Experts
    } else {
        MappedWeights::Everything
    };
    Ok(Placement {
        layers: vec![LayerPlacement { attention: None, experts: None }; sizes.layers.len()],
        mapped,
    })
}

fn place_on_cards(
    sizes: &ModelSizes,
    machine: &MachineMemory,
    options: PlacementOptions,
    min_tokens: u64,
) -> Result<Placement, String> {
    let layers = sizes.layers.len();
    let min_cpu_moe = options.cpu_moe.min(layers);
    let mut cards: Vec<usize> = (0..machine.cards.len()).collect();
    let fits =
        |cards: &[usize], cpu_moe, tokens| fill_cards(sizes, machine, cards, cpu_moe, tokens).is_some();
    let target_tokens = target_tokens(sizes, options);

    if !options.uses_all_cards {
        cards.sort_by_key(|&card| std::cmp::Reverse(machine.cards[card].free));
        let enough = (1..cards.len()).find(|&count| fits(&cards[..count], min_cpu_moe, target_tokens));
        cards.truncate(enough.unwrap_or(cards.len()));
    }
    let max_cpu_moe = if machine.is_unified() { min_cpu_moe } else { layers };
    let cpu_moe = (min_cpu_moe..max_cpu_moe)
        .find(|&cpu_moe| fits(&cards, cpu_moe, target_tokens))
        .unwrap_or(max_cpu_moe);
    if !fits(&cards, cpu_moe, min_tokens) {
        return Err(card_shortage(sizes, machine, cpu_moe, min_tokens));
    }
    // The split that leaves the tightest card the most pages is the one that balances the cards.
    let max_tokens = PAGE * largest(u64::MAX / PAGE, |pages| fits(&cards, cpu_moe, pages * PAGE));
    let layer_cards = fill_cards(sizes, machine, &cards, cpu_moe, max_tokens).expect("these tokens fit");
    let place_layer = |(layer, &card): (usize, &usize)| {
        let is_spilled = layer < cpu_moe && sizes.layers[layer].experts > 0;
        LayerPlacement { attention: Some(card), experts: (!is_spilled).then_some(card) }
    };
    let mut placement = Placement {
        layers: layer_cards.iter().enumerate().map(place_layer).collect(),
        mapped: MappedWeights::Nothing,
    };

    let room = machine.room_on_host().saturating_sub(shared_with_host(&placement, sizes, machine, options)?);
    if sizes.experts(cpu_moe) > room {
        if sizes.is_converted {
            return Err(host_shortage(sizes.experts(cpu_moe), room));
        }
        placement.mapped = MappedWeights::Experts;
    }
    Ok(placement)
}

/// The host memory that weights and cache take on cards that have no memory of their own.
fn shared_with_host(
    placement: &Placement,
    sizes: &ModelSizes,
    machine: &MachineMemory,
    options: PlacementOptions,
) -> Result<u64, String> {
    let shared: Vec<_> =
        (0..machine.cards.len()).filter(|&card| machine.cards[card].shares_host_memory).collect();
    if shared.is_empty() {
        return Ok(0);
    }
    // `tokens` is only a minimum, like a context length: the cache may grow past it.
    let context_length = options.tokens.map(|tokens| tokens as usize);
    let cache_options = CacheOptions { context_length, ..CacheOptions::default() };
    let cache = size_cache(cache_options, sizes.positions as usize, placement.cache_budgets(sizes, machine))?;
    let bytes = |card| {
        let usage = placement.usage(sizes, Some(card));
        usage.weights
            + cache.cache_pages as u64 * PAGE * usage.token_bytes
            + cache.state_slots as u64 * usage.state_bytes
    };
    Ok(shared.into_iter().map(bytes).sum())
}

/// Each layer's card, when each card in turn takes as many layers as it can. `None` if some are left over.
fn fill_cards(
    sizes: &ModelSizes,
    machine: &MachineMemory,
    cards: &[usize],
    cpu_moe: usize,
    tokens: u64,
) -> Option<Vec<usize>> {
    let mut layer_cards = Vec::with_capacity(sizes.layers.len());
    let mut cards = cards.iter().map(|&card| (card, machine.cards[card].room()));
    let (mut card, mut room) = cards.next()?;
    for (index, layer) in sizes.layers.iter().enumerate() {
        let experts = if index < cpu_moe { 0 } else { layer.experts };
        let head = if index + 1 == sizes.layers.len() { sizes.head } else { 0 };
        let fixed = layer.attention + experts + head + MIN_STATE_SLOTS * layer.state_bytes;
        let needed = fixed.saturating_add(tokens.saturating_mul(layer.token_bytes));
        while needed > room {
            (card, room) = cards.next()?;
        }
        room -= needed;
        layer_cards.push(card);
    }
    Some(layer_cards)
}

fn round_up_to_page(tokens: u64) -> u64 {
    tokens.div_ceil(PAGE).saturating_mul(PAGE)
}

/// The largest number up to `limit` that passes, given that all below it do. Zero if none does.
pub fn largest(limit: u64, passes: impl Fn(u64) -> bool) -> u64 {
    let mut low = 0;
    let mut high = limit;
    while low < high {
        let middle = high - (high - low) / 2;
        if passes(middle) { low = middle } else { high = middle - 1 }
    }
    low
}

fn host_shortage(needed: u64, room: u64) -> String {
    format!("the weights need {} of host memory, which has {} to spare", gigabytes(needed), gigabytes(room))
}

fn card_shortage(sizes: &ModelSizes, machine: &MachineMemory, cpu_moe: usize, tokens: u64) -> String {
    let rooms: Vec<_> =
        machine.cards.iter().map(|card| format!("{} on {}", gigabytes(card.room()), card.name)).collect();
    let shortage = format!(
        "the model needs {} for weights and {} for a cache of {tokens} tokens, and there is room for {}",
        gigabytes(sizes.weights() - sizes.experts(cpu_moe)),
        gigabytes(sizes.cache(tokens)),
        rooms.join(" and ")
    );
    match machine.is_unified() {
        true => format!("{shortage}, which shares its memory with other programs"),
        false => format!("even with every expert on the host, {shortage}"),
    }
}
