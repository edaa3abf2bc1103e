use fastrand::Rng;

use super::machine::WORKING_BYTES;
use super::published::{AIR, FLASH, GLM_4_7, MODELS};
use super::*;

const GB: u64 = 1_000_000_000;

/// Three layers in four get the state of GLM-5.3-Flash's, and no cache.
fn make_hybrid(sizes: &mut ModelSizes) {
    for (_, layer) in sizes.layers.iter_mut().enumerate().filter(|(index, _)| index % 4 != 3) {
        layer.token_bytes = 0;
        layer.state_bytes = 4 * (64 * 128 * 128 + 3 * 3 * 8192);
    }
}

fn machine(cards: &[u64], host: u64) -> MachineMemory {
    let cards = cards.iter().enumerate().map(|(ordinal, size)| CardMemory::dedicated(ordinal, size * GB));
    MachineMemory { cards: cards.collect(), host: host * GB }
}

fn random_case(rng: &mut Rng) -> (ModelSizes, MachineMemory, PlacementOptions) {
    let mut sizes =
        MODELS[rng.usize(..MODELS.len())].sizes_at([1.6, 2.3, 3.4, 4.8, 8.5, 16.0][rng.usize(..6)]);
    sizes.is_converted = rng.u8(..5) == 0;
    if rng.u8(..4) == 0 {
        make_hybrid(&mut sizes);
    }
    let cards: Vec<u64> = (0..rng.usize(..=4)).map(|_| [8, 16, 24, 32, 48, 80, 96][rng.usize(..7)]).collect();
    let mut machine = machine(&cards, 16 << rng.u32(..6));
    for card in &mut machine.cards {
        card.free -= rng.u64(..2 * GB);
    }
    if let [only] = &mut machine.cards[..]
        && rng.bool()
    {
        only.shares_host_memory = true;
        only.free = machine.host / 4 * 3;
    }
    let max_tokens = 1 << rng.u32(10..21);
    let options = PlacementOptions {
        cpu_moe: [0, 0, rng.usize(..100), usize::MAX][rng.usize(..4)],
        tokens: rng.bool().then(|| rng.u64(2..max_tokens)),
        uses_all_cards: rng.bool(),
    };
    (sizes, machine, options)
}

/// Adds up the placement independently of `Placement::usage`.
fn assert_fits(
    placement: &Placement,
    sizes: &ModelSizes,
    machine: &MachineMemory,
    options: PlacementOptions,
) {
    let host = machine.cards.len();
    let mut weights = vec![0; host + 1];
    let mut cache = vec![0; host + 1];
    assert_eq!(placement.layers.len(), sizes.layers.len());
    for (index, (devices, layer)) in placement.layers.iter().zip(&sizes.layers).enumerate() {
        let device = devices.attention.unwrap_or(host);
        let head = if index + 1 == sizes.layers.len() { sizes.head } else { 0 };
        cache[device] +=
            options.tokens.unwrap_or(2048).next_multiple_of(64) * layer.token_bytes + 8 * layer.state_bytes;
        if device != host || placement.mapped != MappedWeights::Everything {
            weights[device] += layer.attention + head;
        }
        if devices.experts.is_some() || placement.mapped == MappedWeights::Nothing {
            weights[devices.experts.unwrap_or(host)] += layer.experts;
        }
        assert!(index >= options.cpu_moe || layer.experts == 0 || devices.experts.is_none());
        assert!(!machine.is_unified() || index < options.cpu_moe || devices.experts.is_some());
        assert!(devices.experts.is_none() || devices.experts == devices.attention);
    }
    let mut on_host = weights[host] + cache[host];
    for (index, card) in machine.cards.iter().enumerate() {
        let used = weights[index] + cache[index];
        assert!(used == 0 || used + WORKING_BYTES <= card.free, "{used} bytes on {card:?}");
        on_host += if card.shares_host_memory { used } else { 0 };
    }
    assert!(on_host <= machine.host, "{on_host} bytes on the host");
    assert!(placement.mapped == MappedWeights::Nothing || !sizes.is_converted);
    // The residual stream comes to each device once.
    let mut devices: Vec<_> = placement.layers.iter().map(|devices| devices.attention).collect();
    devices.dedup();
    assert!(
        devices.iter().enumerate().all(|(index, device)| !devices[..index].contains(device)),
        "{devices:?}"
    );
}

#[test]
fn the_models_here_have_their_published_sizes() {
    for model in MODELS {
        let parameters = model.sizes_at(8.0).weights() as f64 / 1e9;
        assert!((parameters / model.parameters as f64 - 1.0).abs() < 0.02, "{parameters}");
    }
}

#[test]
fn every_placement_fits_and_all_advice_works() {
    let mut advised = Vec::new();
    let mut placed = 0;
    for seed in 0..5000 {
        let (mut sizes, mut machine, mut options) = random_case(&mut Rng::with_seed(seed));
        let case = format!("seed {seed}: {machine:?}, {options:?}");
        if let Err(refusal) = place(&sizes, &machine, options) {
            advised.push(std::mem::discriminant(&refusal.advice));
            match refusal.advice {
                Advice::Tokens(tokens) => {
                    let more = PlacementOptions { tokens: Some(tokens + 1), ..options };
                    assert!(tokens >= 2048 && place(&sizes, &machine, more).is_err(), "{case}");
                    options.tokens = Some(tokens);
                }
                Advice::Gguf => sizes.is_converted = false,
                Advice::Cpu | Advice::SmallerFile => machine.cards.clear(),
                Advice::CpuAndGguf => {
                    sizes.is_converted = false;
                    machine.cards.clear();
                }
                Advice::SmallerModel => {
                    assert!(options.tokens.unwrap_or(0) * sizes.token_bytes() > machine.host / 2, "{case}");
                    continue;
                }
                Advice::Quantize => panic!("nothing here knows of quantising; {case}"),
            }
        }
        let placement =
            place(&sizes, &machine, options).unwrap_or_else(|refusal| panic!("{refusal}; {case}"));
        println!("{case}");
        assert_fits(&placement, &sizes, &machine, options);
        placed += 1;
    }
    assert!(placed > 4500, "{placed}");
    for advice in [Advice::Tokens(0), Advice::Gguf, Advice::SmallerFile, Advice::Cpu, Advice::CpuAndGguf] {
        assert!(advised.contains(&std::mem::discriminant(&advice)), "no case gives {advice:?}");
    }
}

#[test]
fn every_placement_leaves_room_for_the_context_that_was_asked_for() {
    for seed in 0..2000 {
        let (sizes, machine, options) = random_case(&mut Rng::with_seed(seed));
        let Ok(placement) = place(&sizes, &machine, options) else { continue };
        let context_length = options.tokens.map(|tokens| tokens as usize);
        let cache_options = CacheOptions { context_length, ..CacheOptions::default() };
        let cache =
            size_cache(cache_options, sizes.positions as usize, placement.cache_budgets(&sizes, &machine));
        let cache = cache.unwrap_or_else(|error| panic!("seed {seed}: {error}"));
        assert!(cache.cache_pages * 64 >= cache.context_length, "seed {seed}");
    }
}

fn spilled(placement: &Placement) -> usize {
    placement.layers.iter().filter(|devices| devices.experts != devices.attention).count()
}

fn layers_on(placement: &Placement, card: usize) -> usize {
    placement.layers.iter().filter(|devices| devices.attention == Some(card)).count()
}

#[test]
fn experts_spill_only_until_a_useful_context_fits() {
    let sizes = FLASH.sizes_at(4.8);
    let on = |card, options| place(&sizes, &machine(&[card], 64), options).unwrap();
    assert_eq!(spilled(&on(24, PlacementOptions::default())), 0);

    // 17.8 GB of weights, 1.8 of cache and 1.6 of working memory are 5.2 too many, and a layer's experts are 0.36.
    let tight = on(16, PlacementOptions::default());
    assert_eq!(spilled(&tight), 15);
    assert_fits(
        &tight,
        &sizes,
        &machine(&[16], 64),
        PlacementOptions { tokens: Some(32_768), ..PlacementOptions::default() },
    );
    assert_eq!(spilled(&on(16, PlacementOptions { tokens: Some(4096), ..PlacementOptions::default() })), 11);
}

#[test]
fn auto_takes_the_cards_it_needs_and_a_list_is_shared_out_by_size() {
    let sizes = AIR.sizes_at(4.8);
    let machine = machine(&[24, 96, 48], 64);
    let needed = place(&sizes, &machine, PlacementOptions::default()).unwrap();
    assert_eq!(layers_on(&needed, 1), 46);

    let all =
        place(&sizes, &machine, PlacementOptions { uses_all_cards: true, ..PlacementOptions::default() })
            .unwrap();
    for (card, share) in [(0, 1.0), (1, 4.0), (2, 2.0)] {
        assert!((layers_on(&all, card) as f64 - 46.0 * share / 7.0).abs() < 1.5, "{all:?}");
    }
}

#[test]
fn a_model_larger_than_memory_keeps_what_every_token_uses() {
    let on = |host| {
        place(&GLM_4_7.sizes_at(2.3), &machine(&[], host), PlacementOptions::default()).unwrap().mapped
    };
    assert_eq!(
        [on(128), on(64), on(16)],
        [MappedWeights::Nothing, MappedWeights::Experts, MappedWeights::Everything]
    );
}
