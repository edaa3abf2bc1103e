fn to_html(text: &str) -> Option<String> {
    super::to_html(text, true)
}

fn link(attributes: &str, text: &str) -> Option<String> {
    Some(format!("<p><a {attributes}target=\"_blank\" rel=\"noopener noreferrer\">{text}</a></p>\n"))
}

#[test]
fn links_and_images_keep_only_web_and_mail_addresses() {
    let forms = |address: &str| {
        [format!("[a](<{address}>)"), format!("![a](<{address}>)"), format!("[a]\n\n[a]: <{address}>")]
    };
    for address in ["http://b.example", "HTTPS://b.example/c?d#e", "MailTo:b@c.example"] {
        for text in forms(address) {
            assert_eq!(to_html(&text), link(&format!("href=\"{address}\" "), "a"), "{text}");
        }
    }
    for address in [
        "javascript:f()",
        "jAvAsCrIpT:f()//http://",
        " javascript:f()",
        "\u{1}javascript:f()",
        "java\tscript:f()",
        "java&#10;script:f()",
        "&#106;avascript&colon;f()",
        "ht\ttp://b.example",
        "httpé://b.example",
        "vbscript:f",
        "data:text/html,b",
        "blob:http://b.example/c",
        "file:///b",
        "http:/v1/models",
        "//b.example",
        "/v1/models",
        "#b",
        "",
    ] {
        for text in forms(address) {
            assert_eq!(to_html(&text), link("", "a"), "{text}");
        }
    }
    assert_eq!(to_html("<javascript:f()>"), link("", "javascript:f()"));
    assert_eq!(to_html("<b@c.example>"), link("href=\"mailto:b@c.example\" ", "b@c.example"));
}

#[test]
fn an_address_or_a_title_cannot_leave_its_attribute() {
    let text = r#"[a](<http://b.example/" onclick="f()\>> '" onclick="f()"><b>')"#;
    let address = "http://b.example/%22%20onclick=%22f()%3E";
    let title = "&quot; onclick=&quot;f()&quot;&gt;&lt;b&gt;";
    assert_eq!(to_html(text), link(&format!("href=\"{address}\" title=\"{title}\" "), "a"));
}

#[test]
fn the_text_chooses_no_class_style_or_id() {
    for text in [
        "```notice\na\n```",
        "# a {#key .notice}",
        "> [!NOTE]\n> a",
        r"\[ a \label{key} \]",
        r"$\eqref{key}$",
    ] {
        let html = to_html(text).unwrap();
        assert!(!html.contains('='), "{html}");
    }
}

#[test]
fn a_bare_address_is_a_link_except_in_code_and_in_links() {
    assert_eq!(
        to_html("http://b.example/c_d"),
        link("href=\"http://b.example/c_d\" ", "http://b.example/c_d")
    );
    assert_eq!(
        to_html("[http://a.example](http://b.example)"),
        link("href=\"http://b.example\" ", "http://a.example")
    );
    for text in ["`http://b.example`", "    http://b.example", "javascript://b.example/%0af()", "file:///b"] {
        assert!(!to_html(text).unwrap().contains("<a"), "{text}");
    }
}

#[test]
fn each_spelling_of_a_formula_is_mathml() {
    let body = "<msub><mi>a</mi><mn>1</mn></msub>";
    for text in ["$a_1$", r"\(a_1\)", r"\( a_1 \)"] {
        assert_eq!(to_html(text).unwrap(), format!("<p><math>{body}</math></p>\n"), "{text}");
    }
    for text in ["$$a_1$$", r"\[a_1\]", "$$\na_1\n$$", "\\[\r\n  a_1\r\n\\]"] {
        assert_eq!(
            to_html(text).unwrap(),
            format!("<p><math display=\"block\">{body}</math></p>\n"),
            "{text}"
        );
    }
    // Markdown alone would see a heading, a list, emphasis and table cells in these.
    for text in ["$$\na\n=\nb\n- c\n$$", r"$a*b*c$", "| a |\n|---|\n| $|b|$ |", r"It costs $5, or \(x\)."] {
        let html = to_html(text).unwrap();
        assert_eq!(html.matches("<math").count(), 1, "{html}");
        assert!(!["<h1", "<li", "<em"].iter().any(|tag| html.contains(tag)), "{html}");
    }
}

#[test]
fn a_boxed_result_is_told_from_one_that_is_struck_out() {
    assert!(to_html(r"$\boxed{7}$").unwrap().contains("downdiagonalstrike"));
    assert!(to_html(r"$\bcancel{7}$").unwrap().contains("updiagonalstrike"));
}

#[test]
fn the_deepest_formula_fits_half_of_a_server_threads_stack() {
    for (open, close) in
        [("{", "}"), ("{", ""), (r"\sqrt", ""), ("a^{", "}"), (r"\boxed", ""), (r"\left(", r"\right)")]
    {
        let depth = 4090 / (open.len() + close.len());
        let text = format!("$${} a{}$$", open.repeat(depth), close.repeat(depth));
        let html = std::thread::Builder::new()
            .stack_size(8 << 20)
            .spawn(move || to_html(&text))
            .unwrap()
            .join()
            .unwrap();
        assert!(!open.contains('{') || !html.unwrap().contains("<math"), "{open}");
    }
}

#[test]
fn prices_code_and_broken_formulas_stay_text() {
    for text in ["$5 and $10", "$5-$10", "$HOME/$USER and $PATH", "$ a $", r"$\nosuch{a}$", "$a"] {
        assert_eq!(to_html(text).unwrap(), format!("<p>{text}</p>\n"));
    }
    assert_eq!(to_html("`$a$`").unwrap(), "<p><code>$a$</code></p>\n");
    assert_eq!(to_html("```\n\\(a\\)\n```").unwrap(), "<pre><code>\\(a\\)\n</code></pre>\n");
}

#[test]
fn code_is_coloured_only_when_asked() {
    let text = "```Python title=a\nif a < 1: # b\n```";
    let html = to_html(text).unwrap();
    for part in [r#"<span class="keyword">if</span>"#, "&lt;", r#"<span class="comment"># b"#] {
        assert!(html.contains(part), "{html}");
    }
    assert_eq!(super::to_html(text, false).unwrap(), "<pre><code>if a &lt; 1: # b\n</code></pre>\n");
}

#[test]
fn no_mix_of_markup_lets_an_element_or_a_mark_through() {
    let parts = [
        "$",
        "$$",
        r"\(",
        r"\)",
        r"\[",
        r"\]",
        "`",
        "```",
        "```html",
        "\n",
        "\n\n",
        "    ",
        "|",
        "|-|",
        "[",
        "](",
        ")",
        "{",
        "}",
        r"\text{",
        r"\operatorname{",
        r"\mathrm{",
        r"\tag{",
        r"\color{",
        "<img src=x>",
        "<",
        "a",
        "é",
        " ",
        "\"",
        "http://a.example/",
        "> ",
        "\\",
    ];
    let mut rng = fastrand::Rng::with_seed(0);
    for _ in 0..20_000 {
        let text: String = (0..rng.usize(..14)).map(|_| parts[rng.usize(..parts.len())]).collect();
        let html = super::to_html(&text, false).unwrap();
        assert!(
            !html.contains("<img") && !html.contains('\u{fffc}') && !html.contains("%EF%BF%BC"),
            "{text:?}: {html}"
        );
    }
}
