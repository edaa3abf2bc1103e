//! Finds a placement that fits.
//!
//! Layers go to the cards in runs, in order, each with its cache. While they do not fit beside a useful context,
//! the experts of one more leading layer move to the host. What the host cannot hold stays in its file.

use ruminate_kernels::PAGE_TOKENS;

use super::assignment::{Mapped, Place, Plan};
use super::cache_size::{CacheOptions, USEFUL_TOKENS, size_cache};
use super::machine::{Card, Machine, gigabytes};
use super::sizes::{LEAST_STATE_SLOTS, Sizes};

/// A plan with less than this is not worth running, unless it was asked for.
const LEAST_TOKENS: u64 = 2048;
const PAGE: u64 = PAGE_TOKENS as u64;

/// What the flags ask for.
#[derive(Clone, Copy, Debug, Default)]
pub struct Request {
    /// The experts of at least this many leading layers stay on the host.
    pub cpu_moe: usize,
    /// The cache holds at least this many.
    pub tokens: Option<u64>,
    /// Whether to spread over every card, or to take only those that are needed.
    pub takes_all_cards: bool,
}

/// The error says what does not fit.
pub fn place(sizes: &Sizes, machine: &Machine, request: Request) -> Result<Plan, String> {
    let tokens =
        request.tokens.unwrap_or(sizes.positions.min(LEAST_TOKENS)).div_ceil(PAGE).saturating_mul(PAGE);
    if machine.cards.is_empty() {
        on_host(sizes, machine, tokens)
    } else {
        on_cards(sizes, machine, request, tokens)
    }
}

fn on_host(sizes: &Sizes, machine: &Machine, least_tokens: u64) -> Result<Plan, String> {
    let cache = sizes.cache(least_tokens);
    if cache > machine.host {
        let free = gigabytes(machine.host);
        return Err(format!(
            "a cache of {least_tokens} tokens needs {}, but {free} is free",
            gigabytes(cache)
        ));
    }
    let room = machine.room_on_host().min(machine.host - cache);
    let mapped = if sizes.weights() <= room {
        Mapped::Nothing
    } else if sizes.is_converted {
        return Err(host_shortage(sizes.weights(), room));
    } else if sizes.without_experts() <= room / 2 {
        // Every token uses these, and the other half keeps the experts that were used last.
        Mapped::Experts
    } else {
        Mapped::Everything
    };
    Ok(Plan { layers: vec![Place { attention: None, experts: None }; sizes.layers.len()], mapped })
}

fn on_cards(sizes: &Sizes, machine: &Machine, request: Request, least_tokens: u64) -> Result<Plan, String> {
    let all = sizes.layers.len();
    let asked = request.cpu_moe.min(all);
    let mut cards: Vec<usize> = (0..machine.cards.len()).collect();
    let fits = |cards: &[usize], cpu_moe, tokens| fill(sizes, machine, cards, cpu_moe, tokens).is_some();
    let useful = if request.tokens.is_some() { least_tokens } else { sizes.positions.min(USEFUL_TOKENS) };
    let useful = useful.div_ceil(PAGE).saturating_mul(PAGE);

    if !request.takes_all_cards {
        cards.sort_by_key(|&card| std::cmp::Reverse(machine.cards[card].free));
        let enough = (1..cards.len()).find(|&count| fits(&cards[..count], asked, useful));
        cards.truncate(enough.unwrap_or(cards.len()));
    }
    let cpu_moe = (asked..all).find(|&cpu_moe| fits(&cards, cpu_moe, useful)).unwrap_or(all);
    if !fits(&cards, cpu_moe, least_tokens) {
        return Err(card_shortage(sizes, &machine.cards, least_tokens));
    }
    // The split that leaves the tightest card the most pages is the one that balances the cards.
    let most = PAGE * largest(u64::MAX / PAGE, |pages| fits(&cards, cpu_moe, pages * PAGE));
    let homes = fill(sizes, machine, &cards, cpu_moe, most).expect("these tokens fit");
    let place = |(layer, &card): (usize, &usize)| {
        let is_spilled = layer < cpu_moe && sizes.layers[layer].experts > 0;
        Place { attention: Some(card), experts: (!is_spilled).then_some(card) }
    };
    let mut plan = Plan { layers: homes.iter().enumerate().map(place).collect(), mapped: Mapped::Nothing };

    let room = machine.room_on_host().saturating_sub(shared_with_host(&plan, sizes, machine, request)?);
    if sizes.experts(cpu_moe) > room {
        if sizes.is_converted {
            return Err(host_shortage(sizes.experts(cpu_moe), room));
        }
        plan.mapped = Mapped::Experts;
    }
    Ok(plan)
}

/// The host memory that weights and cache take on cards that have no memory of their own.
fn shared_with_host(plan: &Plan, sizes: &Sizes, machine: &Machine, request: Request) -> Result<u64, String> {
    let shared: Vec<_> =
        (0..machine.cards.len()).filter(|&card| machine.cards[card].shares_host_memory).collect();
    if shared.is_empty() {
        return Ok(0);
    }
    // `tokens` is only a minimum, like a context length: the cache may grow past it.
    let context_length = request.tokens.map(|tokens| tokens as usize);
    let options = CacheOptions { context_length, ..CacheOptions::default() };
    let cache = size_cache(options, sizes.positions as usize, plan.cache_budgets(sizes, machine))?;
    let bytes = |card| {
        let usage = plan.usage(sizes, Some(card));
        usage.weights + cache.cache_pages as u64 * PAGE * usage.token + cache.state_slots as u64 * usage.state
    };
    Ok(shared.into_iter().map(bytes).sum())
}

/// Each layer's card, if they all fit when each card in turn takes as many as it can.
fn fill(
    sizes: &Sizes,
    machine: &Machine,
    cards: &[usize],
    cpu_moe: usize,
    tokens: u64,
) -> Option<Vec<usize>> {
    let mut homes = Vec::with_capacity(sizes.layers.len());
    let mut cards = cards.iter().map(|&card| (card, machine.cards[card].room()));
    let (mut card, mut room) = cards.next()?;
    for (index, layer) in sizes.layers.iter().enumerate() {
        let experts = if index < cpu_moe { 0 } else { layer.experts };
        let head = if index + 1 == sizes.layers.len() { sizes.head } else { 0 };
        let fixed = layer.attention + experts + head + LEAST_STATE_SLOTS * layer.state;
        let needed = fixed.saturating_add(tokens.saturating_mul(layer.token));
        while needed > room {
            (card, room) = cards.next()?;
        }
        room -= needed;
        homes.push(card);
    }
    Some(homes)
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

fn card_shortage(sizes: &Sizes, cards: &[Card], tokens: u64) -> String {
    let rooms: Vec<_> =
        cards.iter().map(|card| format!("{} on {}", gigabytes(card.room()), card.name)).collect();
    format!(
        "even with every expert on the host, the model needs {} for weights and {} for a cache of {tokens} tokens, \
         and there is room for {}",
        gigabytes(sizes.without_experts()),
        gigabytes(sizes.cache(tokens)),
        rooms.join(" and ")
    )
}
