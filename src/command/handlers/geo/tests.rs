use fastrand::Rng;

use super::area::compute_distance;
use super::geohash::Position;
use crate::command::testing::TestClient;

fn create_cities() -> TestClient {
    let mut client = TestClient::new();
    client.assert_transcript(
        "
        GEOADD g 10.7522 59.9139 oslo 18.0686 59.3293 stockholm      -> 2
        GEOADD g 12.5683 55.6761 copenhagen -21.9426 64.1466 reykjavik   -> 2
    ",
    );
    client
}

#[test]
fn scores_and_digits_match_redis() {
    create_cities().assert_transcript(
        r#"
        ZSCORE g oslo                   -> "3684363714920782"
        GEOPOS g reykjavik none         -> [["-21.94260209798812866", "64.14660027157923139"], nil]
        GEOHASH g oslo reykjavik none   -> ["u4xsudvxb20", "ge2kuttch20", nil]
        GEODIST g oslo stockholm km     -> "416.4161"
        GEODIST g oslo reykjavik        -> "1747538.7993"
        GEODIST g oslo oslo             -> "0.0000"
        GEODIST g oslo none             -> nil
    "#,
    );
}

#[test]
fn geoadd_validates_all_positions_before_it_writes() {
    create_cities().assert_transcript(
        r#"
        GEOADD g 1 1 a 1 86 b          -> ERR invalid longitude,latitude pair 1.000000,86.000000
        GEOADD g NX XX 1 1 a           -> ERR syntax error
        GEOADD g CH CH CH              -> ERR syntax error
        GEOADD g XX CH 1 1 a 1 1 oslo  -> 1
        ZCARD g                        -> 4
    "#,
    );
}

#[test]
fn search_sorts_limits_and_stores_its_result() {
    create_cities().assert_transcript(
        r#"
        GEOSEARCH g FROMMEMBER oslo BYRADIUS 500 km DESC COUNT 2 WITHDIST -> [["copenhagen", "483.4449"], ["stockholm", "416.4161"]]
        GEOSEARCH g FROMLONLAT 12 58 BYBOX 300 600 km ASC                 -> ["oslo", "copenhagen"]
        GEORADIUSBYMEMBER_RO g oslo 0 m WITHHASH                          -> [["oslo", 3684363714920782]]
        GEOSEARCHSTORE out g FROMMEMBER oslo BYRADIUS 300 mi COUNT 2 STOREDIST -> 2
        ZRANGE out 0 -1 WITHSCORES                      -> ["oslo", "0", "stockholm", "258.74958087528677"]
        GEORADIUS g 0 0 1 m STOREDIST g STORE out       -> 0
        EXISTS g out                                    -> 1
        GEORADIUS_RO g 0 0 1 m STORE out                -> ERR syntax error
        GEOSEARCH g FROMMEMBER none BYRADIUS 1 m        -> ERR could not decode requested zset member
        GEOSEARCH none FROMMEMBER none BYRADIUS 1 m     -> []
        GEOSEARCH g FROMMEMBER oslo BYRADIUS 1 m ANY    -> ERR the ANY argument requires COUNT argument
    "#,
    );
}

#[test]
fn scores_that_are_not_geohashes_give_valid_positions() {
    for score in [f64::NEG_INFINITY, -1.0, 0.5, 2f64.powi(53), 1e300, f64::INFINITY] {
        let position = Position::from_score(score);
        assert!(position.is_valid() && position.to_geohash().is_ascii(), "{score}");
    }
}

#[test]
fn search_finds_the_nearest_members_of_a_full_scan() {
    let mut rng = Rng::with_seed(1);
    let mut client = TestClient::new();
    let mut generate_position =
        move || Position { longitude: rng.f64() * 360.0 - 180.0, latitude: rng.f64() * 170.0 - 85.0 };
    let positions: Vec<_> = (0..1500).map(|_| Position::from_score(generate_position().to_score())).collect();
    for (member, Position { longitude, latitude }) in positions.iter().enumerate() {
        client.assert_transcript(&format!("GEOADD g {longitude} {latitude} {member} -> 1"));
    }
    for (radius_km, max_count) in [(300, 99), (900, 99), (3000, 5), (25_000, 40)].repeat(10) {
        let center @ Position { longitude, latitude } = generate_position();
        let mut matches: Vec<_> =
            positions.iter().map(|&position| compute_distance(center, position)).zip(0..).collect();
        matches.retain(|(distance_meters, _)| *distance_meters <= f64::from(radius_km) * 1000.0);
        matches.sort_by(|first, second| first.0.total_cmp(&second.0));
        let expected: Vec<_> = matches.iter().take(max_count).map(|(_, member)| member.to_string()).collect();
        client.assert_transcript(&format!(
            "GEORADIUS g {longitude} {latitude} {radius_km} km COUNT {max_count} -> {expected:?}"
        ));
    }
}
