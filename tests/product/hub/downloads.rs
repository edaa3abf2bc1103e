//! Downloads: what is fetched, and how a failed download goes on.

use std::fs;
use std::process::Stdio;
use std::sync::atomic::Ordering::SeqCst;

use serde_json::json;

use super::mock_hub::{Fault, Files, MockHub, TOKEN, files_of};
use super::{WEIGHTS, assert_pulls, one_gguf};
use crate::support::files::{CheckpointCopy, FLASH, Gguf, checkpoint, gguf_and_draft_layer, path_str};
use crate::support::reference::assert_serves;
use crate::support::server::{Server, assert_contains, failure, ruminate, wait_for};

#[test]
fn sharded_safetensors_download_once_and_then_need_no_network() {
    let shard = |name: &str| if name.contains("mlp") { "a.safetensors" } else { "b.safetensors" };
    let hub = MockHub::with(files_of(&CheckpointCopy::of(&checkpoint(FLASH)).sharded(shard)));
    assert_serves(&hub.serve("acme/flash"), FLASH);
    assert!(hub.cache().join("models--acme--flash/refs/main").exists());
    assert!(!hub.downloads().contains(&"expected.json".to_owned()));
    hub.state.is_down.store(true, SeqCst);
    assert_serves(&hub.serve("acme/flash"), FLASH);
    assert_contains(&failure(&mut hub.run("chat", "acme/other")), &["acme/other", "check the name"]);
}

#[test]
fn among_ggufs_the_default_is_named_and_an_unknown_one_lists_the_rest() {
    let mut files = Files::from([
        ("m-Q8_0.gguf".into(), Gguf::of("GLM-4.7").bytes()),
        ("m-Q4_K_M.gguf".into(), Gguf::of(FLASH).bytes()),
    ]);
    files.extend(Gguf::of("GLM-4.5-Air").split("UD-Q4_K_XL/m-UD-Q4_K_XL"));
    let hub = MockHub::with(files);
    let server = hub.serve("acme/many");
    assert_serves(&server, "GLM-4.7");
    assert_contains(&server.log(), &["using m-Q8_0.gguf", "the largest quantised one that fits"]);
    assert_serves(&hub.serve("acme/many:q4_k_m"), FLASH);
    assert_serves(&hub.serve("acme/many:UD-Q4_K_XL"), "GLM-4.5-Air");
    assert_contains(&failure(&mut hub.run("chat", "acme/many:Q9")), &["Q9", "Q4_K_M", "Q8_0", "UD-Q4_K_XL"]);
}

#[test]
fn a_download_that_is_cut_stalled_or_refused_goes_on_by_itself_and_fetches_nothing_twice() {
    let (hub, bytes) = one_gguf();
    hub.fail_with([Fault::Cut, Fault::Busy, Fault::Cut, Fault::Stall, Fault::Busy, Fault::EndsEarly]);
    let mut pull = hub.command(&["pull", "acme/flash"]);
    let output = pull.env("HF_HUB_DOWNLOAD_TIMEOUT", "1").env("RUMINATE_HUB_RETRIES", "3").output().unwrap();
    assert!(output.status.success(), "{output:?}");
    assert!(fs::read(String::from_utf8(output.stdout).unwrap().trim()).unwrap() == bytes);
    assert_eq!(hub.bytes_sent(WEIGHTS), bytes.len());
}

#[test]
fn a_download_that_gave_up_looks_unfinished_and_is_resumed() {
    let safetensors = files_of(&CheckpointCopy::of(&checkpoint(FLASH)));
    let size = safetensors["model.safetensors"].len();
    let hub = MockHub::with(safetensors);
    hub.fail_with([Fault::Cut, Fault::Busy, Fault::Busy]);
    let error = failure(&mut hub.run("chat", "acme/flash"));
    assert_contains(&error, &["model.safetensors", "503", "run the command again"]);
    assert_contains(&failure(hub.run("chat", "acme/flash").env("HF_HUB_OFFLINE", "1")), &["HF_HUB_OFFLINE"]);
    let list = hub.output(&["list"]);
    assert!(list.contains("acme/flash:unfinished") && !list.contains("ready"), "{list}");

    assert_serves(&hub.serve("acme/flash"), FLASH);
    assert_eq!(hub.bytes_sent("model.safetensors"), size);
}

#[test]
fn a_killed_download_is_resumed_by_the_one_that_waited_for_it() {
    let (hub, bytes) = one_gguf();
    hub.fail_with([Fault::Stall]);
    let mut first = hub.command(&["pull", "acme/flash"]).stderr(Stdio::null()).spawn().unwrap();
    let has_half = |blob: fs::DirEntry| blob.metadata().unwrap().len() == bytes.len() as u64 / 2;
    let blobs = hub.cache().join("models--acme--flash/blobs");
    wait_for("half of the file", || blobs.read_dir().into_iter().flatten().flatten().any(has_half));
    assert_contains(&failure(&mut hub.command(&["rm", "acme/flash"])), &["being downloaded"]);

    let log = hub.cache().join("log");
    let mut second = hub.command(&["pull", "acme/flash"]);
    let mut second = second.stdout(Stdio::null()).stderr(fs::File::create(&log).unwrap()).spawn().unwrap();
    wait_for("the second to wait", || {
        fs::read_to_string(&log).unwrap().contains("waiting for another process")
    });
    first.kill().unwrap();
    first.wait().unwrap();
    assert!(second.wait().unwrap().success());
    assert_pulls(&hub, &bytes);
    assert_eq!(hub.bytes_sent(WEIGHTS), bytes.len());
}

#[test]
fn a_server_that_ignores_ranges_still_gives_the_right_file() {
    let (hub, bytes) = one_gguf();
    hub.fail_with([Fault::Cut, Fault::IgnoresRange, Fault::IgnoresRange]);
    assert_pulls(&hub, &bytes);
}

#[test]
fn a_damaged_download_is_reported_and_not_kept() {
    let (hub, bytes) = one_gguf();
    // The damage is in the part that an earlier request brought.
    hub.fail_with([Fault::DamagedAndCut]);
    let error = failure(&mut hub.command(&["pull", "acme/flash"]));
    assert_contains(&error, &[WEIGHTS, "hash", "run the command again"]);
    assert_eq!(hub.output(&["list"]), "");
    assert_pulls(&hub, &bytes);
}

#[test]
fn a_download_that_the_disk_cannot_hold_is_not_begun() {
    let (hub, _) = one_gguf();
    hub.state.extra_bytes.store(1 << 60, SeqCst);
    let error = failure(&mut hub.command(&["pull", "acme/flash"]));
    assert_contains(&error, &["the download needs", "free", "HF_HOME"]);
    assert_eq!(hub.bytes_sent(WEIGHTS), 0);
}

#[test]
fn rm_frees_what_it_says_and_touches_nothing_else() {
    let small = Gguf::of(FLASH).bytes();
    let parts = Gguf::of("GLM-4.5-Air").split("UD-Q4_K_XL/m-UD-Q4_K_XL");
    let split_size: usize = parts.iter().map(|(_, bytes)| bytes.len()).sum();
    // Equal files share one blob.
    let mut files = Files::from([("m-Q8_0.gguf".into(), small.clone()), ("m-Q6_K.gguf".into(), small)]);
    files.extend(parts);
    let hub = MockHub::with(files);
    hub.output(&["pull", "acme/many:Q8_0", "acme/many:Q6_K", "acme/many:Q4_K_XL", "acme/other:Q8_0"]);
    hub.commit([]);
    hub.output(&["pull", "acme/many:Q4_K_XL"]);
    let foreign = hub.cache().join("models--acme--other/snapshots/old/notes.txt");
    fs::create_dir_all(foreign.parent().unwrap()).unwrap();
    fs::write(&foreign, "another tool's").unwrap();

    let names = ["acme/many:Q6_K", "acme/many:Q8_0", "acme/many:UD-Q4_K_XL"];
    assert_contains(&hub.output(&["list"]), &names);
    assert_contains(&failure(&mut hub.command(&["rm", "acme/many"])), &names);
    assert_contains(&failure(&mut hub.command(&["rm", "acme/none"])), &["ruminate list"]);
    let freed = format!("freed {}", indicatif::DecimalBytes(split_size as u64));
    if cfg!(unix) {
        assert_contains(&hub.output(&["rm", names[2]]), &[names[2], &freed]);
        assert_contains(&hub.output(&["rm", names[0]]), &["freed 0 B"]);
    } else {
        hub.output(&["rm", names[2], names[0]]);
    }
    hub.state.is_down.store(true, SeqCst);
    assert_serves(&hub.serve(names[1]), FLASH);

    hub.output(&["rm", "acme/many", "acme/other"]);
    assert_eq!(hub.output(&["list"]), "");
    assert!(!hub.cache().join("models--acme--many").exists());
    assert!(foreign.exists());
}

#[test]
fn a_short_name_stands_for_a_repository_and_an_unknown_one_lists_them() {
    let (hub, _) = one_gguf();
    assert_serves(&hub.serve("GLM-4.7-Flash"), FLASH);
    assert_contains(&hub.output(&["list"]), &["unsloth/GLM-4.7-Flash-GGUF:F32"]);
    assert_contains(&failure(&mut hub.run("chat", "glm-9")), &["glm-9", "glm-4.7-flash", "glm-4.5-air"]);
}

#[test]
fn doctor_plans_from_the_headers_as_it_does_from_the_files() {
    let shard = |name: &str| if name.contains("mlp") { "a.safetensors" } else { "b.safetensors" };
    let sharded = files_of(&CheckpointCopy::of(&checkpoint(FLASH)).sharded(shard));
    for files in [sharded, Gguf::of("GLM-5.2").split("m-F32").into_iter().collect()] {
        let hub = MockHub::with(files);
        // Free memory varies from run to run.
        let plan = || {
            let text = hub.output(&["doctor", "--model", "acme/flash", "--device", "cpu", "--ctx", "100"]);
            assert_contains(&text, &["attention and cache", "it fits, with a context of about 100 tokens"]);
            text.split("| device").next().unwrap().to_owned()
        };
        let from_headers = plan();
        assert_eq!(hub.downloads(), [""; 0]);
        assert!(!hub.cache().exists());
        hub.output(&["pull", "acme/flash"]);
        hub.state.is_down.store(true, SeqCst);
        assert_eq!(plan(), from_headers);
    }
}

#[test]
fn what_cannot_be_run_is_refused_before_its_weights_are_downloaded() {
    let mut gguf = Gguf::of(FLASH);
    gguf.set("deepseek2.expert_group_count", 8);
    let unknown = CheckpointCopy::of(&checkpoint(FLASH))
        .edit_json("config.json", |config| config["model_type"] = "glm9_next".into());
    let mlx = CheckpointCopy::of(&checkpoint(FLASH))
        .edit_json("config.json", |config| config["quantization"] = json!({"group_size": 64, "bits": 4}));
    // As NVFP4 is published, with nothing in its config.
    let packed = CheckpointCopy::of(&checkpoint(FLASH)).edit_tensors(|tensors| {
        let name = "model.layers.1.mlp.experts.0.up_proj.weight";
        tensors.insert(name.into(), tensors[name].to_dtype(candle_core::DType::U8).unwrap());
    });
    assert_contains(&failure(&mut ruminate(&["doctor", path_str(packed.folder())])), &["U8", "NVFP4"]);
    for (files, word) in [
        (files_of(&packed), "NVFP4"),
        (files_of(&unknown), "glm9_next"),
        (files_of(&mlx), "MLX"),
        (Files::from([("model-F32.gguf".into(), gguf.bytes())]), "group"),
    ] {
        let hub = MockHub::with(files);
        assert_contains(&failure(&mut hub.run("chat", "acme/new")), &[word]);
        assert!(!hub.downloads().iter().any(|name| name.starts_with("model")), "{:?}", hub.downloads());
    }
}

#[test]
fn a_model_that_cannot_be_loaded_with_these_flags_is_not_downloaded() {
    let mut gguf = Gguf::of(FLASH);
    gguf.set("deepseek2.context_length", u32::MAX);
    let hub = MockHub::with(Files::from([(WEIGHTS.into(), gguf.bytes())]));
    let error = failure(hub.run("chat", "acme/flash").args(["--ctx", "4000000000"]));
    assert_contains(&error, &["cache of 4000000000 tokens"]);
    assert_eq!(hub.downloads(), [""; 0]);
}

#[test]
fn a_quant_is_found_inside_a_name_and_after_a_commit_and_is_never_a_draft_layer() {
    let hub = MockHub::with(Files::from([
        ("MTP/mtp-m-Q8_0.gguf".into(), b"no model".to_vec()),
        ("Q8_0/some-model-Q8_0.gguf".into(), Gguf::of("GLM-4.7").bytes()),
        ("m-Q4_K_M-imat.gguf".into(), Gguf::of(FLASH).bytes()),
    ]));
    assert_serves(&hub.serve("acme/many:Q4_K_M"), FLASH);
    hub.commit([]);
    assert_serves(&hub.serve("acme/many:Q8_0"), "GLM-4.7");
    hub.state.is_down.store(true, SeqCst);
    assert_serves(&hub.serve("acme/many:Q4_K_M"), FLASH);
}

#[test]
fn a_draft_layer_comes_with_a_model_that_lacks_the_layer_and_goes_with_the_last_one() {
    let [(_, model), (_, head)] = gguf_and_draft_layer();
    let hub = MockHub::with(Files::from([
        ("demo-Q4_K_M.gguf".into(), model.clone()),
        ("demo-Q8_0.gguf".into(), model),
        ("demo-F32.gguf".into(), Gguf::of("demo-mtp").bytes()),
        ("mtp-demo-Q8_0.gguf".into(), head.clone()),
        ("mtp-other.gguf".into(), head.clone()),
        ("old/mtp-demo-Q4_K_M.gguf".into(), head),
    ]));
    hub.output(&["pull", "acme/demo:F32"]);
    hub.output(&["rm", "acme/demo"]);
    assert_eq!(hub.downloads(), ["demo-F32.gguf"]);

    // The flag refuses a model without the layer.
    let serve = |model| Server::spawn(hub.run("serve", model).args(["--draft", "mtp"]));
    drop(serve("acme/demo:Q4_K_M"));
    assert_eq!(hub.downloads()[1..], ["demo-Q4_K_M.gguf", "mtp-demo-Q8_0.gguf"]);
    hub.output(&["pull", "acme/demo:Q8_0"]);
    hub.output(&["rm", "acme/demo:Q4_K_M"]);
    hub.state.is_down.store(true, SeqCst);
    drop(serve("acme/demo:Q8_0"));
    hub.output(&["rm", "acme/demo"]);
    assert!(!hub.cache().join("models--acme--demo").exists());
}

#[test]
fn a_draft_layer_that_cannot_be_run_is_not_downloaded_and_the_model_is() {
    let [(_, model), _] = gguf_and_draft_layer();
    let hub = MockHub::with(Files::from([
        (WEIGHTS.into(), model),
        ("mtp-model.gguf".into(), b"no model".to_vec()),
    ]));
    assert_contains(&hub.serve("acme/flash").log(), &["the draft layer is left out", "mtp-model.gguf"]);
    assert_eq!(hub.downloads(), [WEIGHTS]);
}

#[test]
fn a_gated_model_names_the_token() {
    let hub = MockHub::with(files_of(&CheckpointCopy::of(&checkpoint(FLASH))));
    hub.state.is_gated.store(true, SeqCst);
    assert_contains(&failure(&mut hub.run("chat", "acme/flash")), &["gated", "HF_TOKEN"]);
    // The mock's store refuses a token, which must not follow a redirect to another host.
    assert!(hub.command(&["pull", "acme/flash"]).env("HF_TOKEN", TOKEN).output().unwrap().status.success());
}
