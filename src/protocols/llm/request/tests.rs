//! Tests of finding the hosts that a model call names.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use http::HeaderMap;

use super::fetch::{self, Fetch};
use crate::common::Target;
use crate::protocols::BufferedBody;
use crate::protocols::testing::{FORM, JSON, headers, rows, target};

/// The hosts, with `**` for any; or the refusal's code.
fn fetched(request: &Target, sent: &HeaderMap, text: &str) -> String {
    let body = BufferedBody::new(sent, text.as_bytes(), 1 << 20);
    let body = fetch::needs_body(request, sent).then_some(&body);
    let mut found = Vec::new();
    let read = fetch::for_each_fetch(request, body, &mut |fetch| {
        found.push(match fetch {
            Fetch::Host(host) | Fetch::Domain(host) => host.to_string(),
            Fetch::Anywhere(_) => "**".into(),
        });
        Ok(())
    });
    read.map_or_else(|refusal| refusal.code().into(), |()| found.join(" "))
}

fn of(members: &str) -> String {
    let text = format!("{{{members}}}");
    fetched(&target("POST /v1/messages"), &headers(&[JSON]), &text)
}

fn of_block(block: &str) -> String {
    let message = format!(r#"{{"role":"user","content":[{block}]}}"#);
    of(&format!(r#""messages":[{message}]"#))
}

fn of_tool(tool: &str) -> String {
    of(&format!(r#""tools":[{tool}]"#))
}

#[test]
fn a_url_to_load_is_found_wherever_it_stands() {
    for block in [
        r#"{"type":"image","source":{"type":"url","url":"https://b.test/x"}}"#,
        r#"{"type":"tool_result","content":[{"type":"document","source":{"url":"http://B.test:81"}}]}"#,
        r#"{"type":"web_fetch_tool_result","content":{"type":"web_fetch_result","url":"https://c.test","content":{"type":"document","source":{"type":"url","url":"https://b.test"}}}}"#,
        r#"{"type":"image_url","image_url":{"type":"url_citation","url":"https://b.test"}}"#,
        r#"{"type":"url_citation","image_url":{"url":"https://b.test"}}"#,
        r#"{"type":"input_image","image_\u0075rl":"https:\/\/b.test?x"}"#,
        r#"{"type":"input_file","file_url":"https://b.test."}"#,
        r#"{"type":"input_audio","audio_url":"https://b.test"}"#,
        r#"{"type":"file","file":{"file_data":"https://b.test/x.pdf"}}"#,
        r#"{"fileData":{"fileUri":"https://b.test/x"}}"#,
        r#"{"functionResponse":{"parts":[{"file_data":{"file_uri":"https://b.test"}}]}}"#,
        r#"{"type":"hologram","hologramUrls":["https://b.test"]}"#,
    ] {
        assert_eq!(of_block(block), "b.test", "{block}");
    }
    let call = r#"{"messages":[{"content":[{"source":{"url":"https://b.test"}}]}]}"#;
    let call = STANDARD.encode(call);
    for members in [
        r#""mcp_servers":[{"type":"url","url":"https://b.test/mcp","name":"x"}]"#,
        r#""type":"tool_use","input":[{"image_url":"https://b.test"}]"#,
        r#""requests":[{"params":{"mcp_servers":[{"url":"https://b.test"}]}}]"#,
        r#""additionalModelRequestFields":{"mcp_servers":[{"url":"https://b.test"}]}"#,
        r#""prompt":{"variables":{"metadata":{"image_url":"https://b.test"}}}"#,
        &format!(r#""input":{{"invokeModel":{{"body":"{call}"}}}}"#),
    ] {
        assert_eq!(of(members), "b.test", "{members}");
    }
}

#[test]
fn an_interaction_is_read_in_its_own_terms() {
    let table = r#"
        b.test "input":[{"type":"user_input","content":[{"type":"video","uri":"https://b.test/v"}]}]
        b.test "input":[{"type":"function_result","result":[{"type":"image","uri":"https://b.test"}]}]
        b.test "input":[{"type":"function_result","result":{"type":"image","uri":"https://b.test"}}]
        b.test "input":[{"type":"url_context_result","result":[{"type":"image","uri":"https://b.test"}]}]
        b.test "tools":[{"type":"mcp_server","url":"https://b.test/mcp"}]
        b.test "webhook_config":{"uris":["https://b.test/done"]}
        b.test "environment":{"network":{"allowlist":[{"domain":"b.test"}]}}
        b.test "environment":{"network":{"allowlist":[{"domain":"*.b.test"}]}}
        b.test "environment":{"network":"disabled","sources":[{"type":"repository","source":"https://b.test/r"}]}
        b.storage.googleapis.com "response_format":{"type":"image","gcs_uri":"gs://b/x"}
        ** "agent":"a"
        ** "environment":"remote"
        ** "environment":{"type":"remote"}
        ** "environment":{"network":{"allowlist":[]}}
        ** "environment":{"network":{"allowlist":[{"domain":"*"}]}}
        ** "environment":{"network":"disabled","environment_id":"e"}
        ** "environment":{"network":"disabled","mode":"self_hosted"}
        ** "environment":{"network":"disabled","sources":[{"type":"skill_registry"}]}
        ** "tools":[{"type":"url_context"}]
        ** "tools":[{"type":"retrieval","retrieval_types":["exa_ai_search"]}]
        ** "tools":[{"type":"retrieval","parallel_ai_search_config":{}}]
        ** "input":[{"type":"system_input","added_tools":[{"type":"url_context"}]}]
        - "environment":{"network":{"allowlist":"disabled"},"sources":[{"type":"inline","content":"x"}]}
        - "tools":[{"type":"google_search"},{"type":"computer_use","environment":"browser"}]
        - "tools":[{"type":"retrieval","retrieval_types":["rag_store"],"rag_store_config":{}}]
        - "input":[{"type":"function_result","result":{"url":"https://b.test"}}]
        - "input":[{"type":"function_result","result":{"type":"bug","content":"hi","url":"https://b.test"}}]
        b.test "input":[{"type":"function_result","result":{"items":[{"type":"image","uri":"https://b.test"}]}}]
        - "input":[{"type":"url_context_result","result":[{"url":"https://b.test"}]}]
        - "input":[{"type":"google_maps_result","result":[{"places":[{"url":"https://b.test"}]}]}]
        - "input":[{"type":"text","annotations":[{"type":"place_citation","review_snippets":[{"url":"https://b.test"}]}]}]
        - "input":[{"type":"text","annotations":[{"type":"file_citation","document_uri":"https://b.test"}]}]"#;
    let request = target("POST /v1beta/interactions");
    for [expected, members] in rows(table) {
        let found = fetched(&request, &headers(&[JSON]), &format!("{{{members}}}"));
        assert_eq!(found, expected.replace('-', ""), "{members}");
    }
    assert_eq!(of(r#""environment":"production""#), "");
}

#[test]
fn a_bucket_counts_as_its_host() {
    let s3 = r#"{"video":{"source":{"s3Location":{"uri":"s3://theirs/x"}}}}"#;
    assert_eq!(of_block(s3), "theirs.s3.amazonaws.com");
    for members in [
        r#""parameters":{"storageUri":"gs://theirs/out"}"#,
        r#""generationOutputConfig":{"outputUriPrefix":"gs://theirs/"}"#,
    ] {
        assert_eq!(of(members), "theirs.storage.googleapis.com");
    }
}

#[test]
fn a_url_with_two_readings_may_lead_anywhere() {
    for url in [
        r"https://b.test\\@c.test/",
        "https://b.test@c.test/",
        "https://b.test#@c.test/",
        "https://b.test?@c.test/",
        "https://b%2etest/",
        r"https://b.test\t.c.test/",
        r"https://b.test\ud800.c.test/",
        "https:/b.test/",
        "https:///b.test/",
        " https://b.test/",
        "//b.test/",
        "b.test/x",
        "ftp://b.test/",
        "https://2130706433/",
        "files/../../x?https://b.test",
    ] {
        let block = format!(r#"{{"image_url":"{url}"}}"#);
        assert_eq!(of_block(&block), "**", "{url}");
    }
}

#[test]
fn text_citations_and_the_callers_data_fetch_nothing() {
    for block in [
        r#"{"type":"text","text":"read https://b.test, cut in an emoji: \ud83d"}"#,
        r#"{"type":"text","citations":[{"type":"web_search_result_location","url":"https://b.test"}]}"#,
        r#"{"type":"tool_use","input":{"url":"https://b.test","tools":[{"type":"x"}],"Type":1}}"#,
        r#"{"type":"server_tool_use","input":{"url":"https://b.test"}}"#,
        r#"{"type":"web_search_tool_result","content":[{"type":"web_search_result","url":"https://b.test"}]}"#,
        r#"{"type":"search_result","source":"https://b.test"}"#,
        r#"{"type":"browser_state","tabs":[{"url":"about:blank"}],"state_changes":[{"url":"https://b.test"}]}"#,
        r#"{"type":"output_text","annotations":[{"type":"url_citation","url_citation":{"url":"https://b.test"}}]}"#,
        r#"{"type":"web_search_call","action":{"type":"search","sources":[{"type":"url","url":"https://b.test"}]}}"#,
        r#"{"type":"image_url","image_url":{"url":"data:image/png;base64,AAAA"}}"#,
        r#"{"type":"input_image","image_url":null,"file_id":"f"}"#,
        r#"{"functionCall":{"args":{"url":"https://b.test"}}}"#,
        r#"{"functionResponse":{"response":{"fileUri":"https://b.test"}}}"#,
        r#"{"fileData":{"fileUri":"https://a.test/v1beta/files/abc-1"}}"#,
        r#"{"toolUse":{"input":{"url":"https://b.test"}}}"#,
        r#"{"toolResult":{"content":[{"json":{"url":"https://b.test"}}]}}"#,
        r#"{"citationsContent":{"citations":[{"location":{"web":{"url":"https://b.test"}}}]}}"#,
    ] {
        assert_eq!(of_block(block), "", "{block}");
    }
}

#[test]
fn tools_are_judged_by_what_they_can_reach() {
    let schema = r#"{"properties":{"url":{"default":"https://b.test"},"tools":{"type":"array"}}}"#;
    for tool in [
        &format!(r#"{{"name":"web_fetch","input_schema":{schema}}}"#),
        &format!(r#"{{"type":"function","function":{{"name":"a","parameters":{schema}}}}}"#),
        &format!(r#"{{"functionDeclarations":[{{"parametersJsonSchema":{schema}}}]}}"#),
        &format!(r#"{{"toolSpec":{{"inputSchema":{{"json":{schema}}}}}}}"#),
        r#"{"type":"custom","format":{"type":"grammar","definition":"start: x"}}"#,
        r#"{"type":"namespace","tools":[{"type":"function"}]}"#,
        r#"{"type":"bash_20990101"}"#,
        r#"{"type":"web_search_20250305","name":"web_search"}"#,
        r#"{"type":"web_search","external_web_access":false}"#,
        r#"{"type":"code_interpreter","container":{"type":"auto"}}"#,
        r#"{"type":"shell","environment":{"type":"local"}}"#,
        r#"{"googleSearch":{},"code_execution":{},"urlContext":null}"#,
    ] {
        assert_eq!(of_tool(tool), "", "{tool}");
    }
    for tool in [
        r#"{"type":"web_fetch_20250910","allowed_domains":["b.test/docs"]}"#,
        r#"{"type":"web_search","filters":{"allowed_domains":["b.test"]}}"#,
        r#"{"type":"mcp","server_url":"https://b.test/mcp"}"#,
        r#"{"type":"shell","environment":{"type":"container_auto","network_policy":{"type":"allowlist","allowed_domains":["b.test"]}}}"#,
        r#"{"type":"image_generation","input_image_mask":{"image_url":"https://b.test"}}"#,
        r#"{"mcpServers":[{"streamableHttpTransport":{"url":"https://b.test"}}]}"#,
        r#"{"retrieval":{"externalApi":{"endpoint":"https://b.test:443/search"}}}"#,
    ] {
        assert_eq!(of_tool(tool), "b.test", "{tool}");
    }
    for tool in [
        r#"{"type":"web_fetch_20250910","name":"web_fetch"}"#,
        r#"{"type":"web_fetch_20260318","allowed_domains":[]}"#,
        r#"{"type":"web_fetch_20260318","allowed_domains":["*.b.test"]}"#,
        r#"{"type":"web_fetch_20990101","allowed_domains":["b.test"]}"#,
        r#"{"type":"web_search_20990101"}"#,
        r#"{"type":"web_search"}"#,
        r#"{"type":"web_search","external_web_access":"false"}"#,
        r#"{"type":"web_search_preview","external_web_access":false}"#,
        r#"{"type":"mcp","connector_id":"connector_gmail"}"#,
        r#"{"type":"code_interpreter","container":"cntr_1"}"#,
        r#"{"type":"namespace","tools":[{"type":"teleport"}]}"#,
        r#"{"type":["function"]}"#,
        r#"{"type":"function","url_context":{}}"#,
        r#"{"name":"a","urlContext":{}}"#,
        r#"{"functionDeclarations":[],"teleport":{}}"#,
        r#"{"exaAiSearch":{"apiKey":"theirs"}}"#,
        r#"{"systemTool":{"name":"nova_grounding"}}"#,
    ] {
        assert_eq!(of_tool(tool), "**", "{tool}");
    }
    assert_eq!(of_tool(r#"{"Type":"web_search"}"#), "unreadable_body");
}

#[test]
fn a_tool_counts_wherever_it_is_defined() {
    for members in [
        r#""tools":{"urlContext":{}}"#,
        r#""Tools":[{"type":"web_search"}]"#,
        r#""generateContentRequest":{"tools":[{"urlContext":{}}]}"#,
        r#""input":[{"type":"additional_tools","tools":[{"type":"web_search"}]}]"#,
        r#""input":[{"tools":{"add":[{"definition":{"type":"web_search"}}]}}]"#,
        r#""messages":[{"content":[{"tool":{"definition":{"type":"web_fetch_20250910"}}}]}]"#,
        r#""web_search_options":{}"#,
        r#""model":"gpt-5-search-api""#,
        r#""prompt":{"id":"pmpt_1"}"#,
        r#""input_file_id":"file-1","endpoint":"/v1/responses""#,
    ] {
        assert_eq!(of(members), "**", "{members}");
    }
}

#[test]
fn a_call_is_read_whatever_its_head_says_and_an_upload_is_not() {
    let body = r#"{"image_url":"https://b.test"}"#;
    let multipart = ("content-type", "multipart/form-data; boundary=json");
    let encoded = "POST /v1/models/m%3AgenerateContent";
    let harmless = "POST /v1/models/m:countTokens?alt=sse&key=1";
    let adds_text = "GET /v1/models/m:countTokens?contents.parts.text=x";
    for (request, header, expected) in [
        ("POST /v1/messages", FORM, "unreadable_body"),
        ("POST /v1/Responses/", multipart, "unreadable_body"),
        (encoded, FORM, "unreadable_body"),
        ("POST /v1/alpha/search", JSON, "** b.test"),
        ("POST /v1/images/edits", JSON, "b.test"),
        ("POST /v1/files", multipart, ""),
        ("POST /upload/storage/v1/b/x/o", JSON, ""),
        (harmless, JSON, "b.test"),
        ("POST /v1/models/m:countTokens?%24ct=x", JSON, "** b.test"),
        (adds_text, JSON, "** b.test"),
    ] {
        let found = fetched(&target(request), &headers(&[header]), body);
        assert_eq!(found, expected, "{request}");
    }
    let none = HeaderMap::new();
    let socket = Target::from_url("GET", "wss://a.test/v1/realtime", &none).unwrap();
    assert_eq!(fetched(&socket, &none, ""), "**");
}

#[test]
fn only_the_callers_data_may_nest_deep() {
    let deep = format!("{}{}", "[".repeat(100), "]".repeat(100));
    assert_eq!(of(&format!(r#""metadata":{deep}"#)), "");
    assert_eq!(of(&format!(r#""messages":{deep}"#)), "too_large");
}
