//! What makes the results fit to publish: Markdown, progress, and what is left after Ctrl-C or an error.

use std::fs;

use crate::support::bench::SMALL_SESSION;
use crate::support::files::{path_str, read_json, write_files};
use crate::support::server::{Server, assert_contains, failure, ruminate};

#[test]
fn markdown_has_the_provenance_and_no_key_and_a_name_stays_text() {
    let name = "`x` | <script>[a](b)\u{ffff}";
    let server = Server::start(&["--model-name", name, "--api-key", "sesame"]);
    let folder = tempfile::tempdir().unwrap();
    let flags = ["--api-key", "sesame", "--markdown", "a.md", "--json", "a.json", "--svg", "a.svg"];
    let mut command = ruminate(&["bench", "--url", &server.url]);
    let output = command.args(flags).args(SMALL_SESSION).current_dir(&folder).output().unwrap();
    assert_contains(
        &String::from_utf8_lossy(&output.stderr),
        &["preserved: 0/18 requests", "interleaved: 9/18"],
    );

    let [markdown, json, svg] =
        ["a.md", "a.json", "a.svg"].map(|name| fs::read_to_string(folder.path().join(name)).unwrap());
    let version = format!("- Server: `ruminate {}`", env!("CARGO_PKG_VERSION"));
    let command = format!("RUMINATE_THREADS=2 ruminate bench --url {} --api-key HIDDEN", server.url);
    assert_contains(
        &markdown,
        &[&format!("- Model: `` {name} ``"), &version, "logical cores", &command, "| preserved "],
    );
    assert!(!markdown.contains("sesame") && !json.contains("sesame"));
    assert!(svg.contains("&lt;script&gt;") && !svg.contains('\u{ffff}'));
    assert_eq!(read_json(&folder.path().join("a.json"))["provenance"]["model"], name);
}

#[cfg(unix)]
#[test]
fn a_signal_leaves_the_results_so_far() {
    use std::io::{BufRead, BufReader};
    use std::process::{Command, Stdio};

    let endless_task = ["--task", r#"[ "$RUMINATE_TASK_SEED" = 1 ] || sleep 999"#];
    let endless_session = [&SMALL_SESSION[..], &["--repeat", "9999"]].concat();
    for (flags, signal, awaited, finished) in [
        (&endless_task[..], "-INT", "seed 2", "/tasks/interleaved/passes"),
        (&endless_session, "-TERM", "interleaved: ", "/policies/preserved/computed_tokens"),
    ] {
        let folder = tempfile::tempdir().unwrap();
        let mut command = ruminate(&["bench", "--json", "a.json", "--markdown", "a.md"]);
        let mut bench = command
            .args(flags)
            .current_dir(&folder)
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let mut log = BufReader::new(bench.stderr.take().unwrap()).lines();
        assert!(log.any(|line| line.unwrap().contains(awaited)));
        assert!(Command::new("kill").args([signal, &bench.id().to_string()]).status().unwrap().success());

        let output = bench.wait_with_output().unwrap();
        assert_eq!(output.status.code(), Some(130));
        let results = read_json(&folder.path().join("a.json"));
        assert!(results["complete"] == false && results.pointer(finished).unwrap().as_u64() > Some(0));
        assert!(results["task_runs"].as_array().is_none_or(|runs| runs.len() == 2));
        for text in [
            String::from_utf8(output.stdout).unwrap(),
            fs::read_to_string(folder.path().join("a.md")).unwrap(),
        ] {
            assert_contains(&text, &["results so far", "| preserved "]);
        }
    }
}

#[test]
fn a_run_that_fails_harms_no_file() {
    let trace = r#"[{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]"#;
    let (folder, file) = write_files(&[("trace.json".into(), trace.into())]);
    let file = path_str(&file);
    for (flags, words) in [
        (&["--trace", file, "--json", "./trace.json"][..], "named twice"),
        (&["--json", "new", "--markdown", "./new"], "named twice"),
        (&["--json", "new", "--markdown", "no/such/folder"], "cannot write"),
        (&["--json", "new", "--markdown", file, "--ctx", "10"], "does not fit"),
    ] {
        assert_contains(&failure(ruminate(&["bench"]).args(flags).current_dir(&folder)), &[words]);
        assert_eq!(fs::read_to_string(file).unwrap(), trace);
        assert_eq!(folder.path().read_dir().unwrap().count(), 1);
    }
}
