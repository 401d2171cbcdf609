use super::*;

#[test]
fn a_key_is_edited_in_the_case_that_the_file_has() {
    let text = "DISABLE-REQUIRE = true\n[NVIDIA-CONTAINER-RUNTIME]\nmode = 'cdi'\n";
    let mut file = ConfigFile::parse(text).unwrap();
    file.put(keys::DISABLE_REQUIRE, false).unwrap();
    file.put(keys::DEBUG, "/log").unwrap();
    let edited = text.replace("true", "false") + "debug = \"/log\"\n";
    assert_eq!(file.to_string(), edited);
    file.normalize().unwrap();
    assert_eq!(file.0.get(&parts(keys::MODE.name)), Some(&"cdi".into()));
    assert_eq!(Config::parse(&file.to_string()), Config::parse(&edited));
}
