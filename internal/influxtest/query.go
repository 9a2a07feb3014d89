package influxtest

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/url"
	"slices"
	"strings"
)

// Series is one series of an InfluxQL result. Numbers, and times in epoch
// nanoseconds, are json.Number; a missing value is nil.
type Series struct {
	Name    string
	Tags    map[string]string
	Columns []string
	Values  [][]any
}

// Point is a stored point. Numeric fields are float64.
type Point struct {
	Measurement string
	Tags        map[string]string
	Fields      map[string]any
	Time        int64
}

// Query runs InfluxQL on Bucket and returns the series of all its statements.
func (s *Server) Query(query string) ([]Series, error) {
	form := url.Values{"db": {Bucket}, "epoch": {"ns"}, "q": {query}}
	body, err := s.request(http.MethodPost, "/query", "application/x-www-form-urlencoded", form.Encode())
	if err != nil {
		return nil, fmt.Errorf("%s: %w", query, err)
	}
	var responseBody struct {
		Results []struct {
			Series []Series
			Error  string
		}
	}
	decoder := json.NewDecoder(bytes.NewReader(body))
	decoder.UseNumber()
	if err := decoder.Decode(&responseBody); err != nil {
		return nil, fmt.Errorf("%s: %w", query, err)
	}
	var all []Series
	for _, result := range responseBody.Results {
		if result.Error != "" {
			return nil, fmt.Errorf("%s: %s", query, result.Error)
		}
		all = append(all, result.Series...)
	}
	return all, nil
}

// Write stores line protocol in Bucket.
func (s *Server) Write(lines []byte) error {
	_, err := s.request(http.MethodPost, "/api/v2/write?bucket="+Bucket, "text/plain", string(lines))
	return err
}

// Reset empties Bucket, which is quicker than starting another server.
func (s *Server) Reset() error {
	_, err := s.Query("DROP DATABASE " + Bucket + "; CREATE DATABASE " + Bucket)
	return err
}

// Points returns all points of the named measurements, or of every one, sorted
// by measurement, time and tags. Equal contents give equal results.
func (s *Server) Points(measurements ...string) ([]Point, error) {
	listed, err := s.Query("SHOW MEASUREMENTS")
	if err != nil || len(listed) == 0 {
		return nil, err
	}
	// One statement for all would hide a field that has another type elsewhere.
	var query strings.Builder
	for _, row := range listed[0].Values {
		if name := fmt.Sprint(row[0]); len(measurements) == 0 || slices.Contains(measurements, name) {
			fmt.Fprintf(&query, "SELECT * FROM %q GROUP BY *;", name)
		}
	}
	if query.Len() == 0 {
		return nil, nil
	}
	all, err := s.Query(query.String())
	if err != nil {
		return nil, err
	}
	var points []Point
	for _, series := range all { // InfluxDB orders them by their tags
		maps.DeleteFunc(series.Tags, func(_, value string) bool { return value == "" })
		for _, row := range series.Values {
			p := Point{Measurement: series.Name, Tags: series.Tags, Fields: map[string]any{}}
			for i, value := range row {
				number, numeric := value.(json.Number)
				switch {
				case i == 0:
					p.Time, err = number.Int64()
				case numeric:
					p.Fields[series.Columns[i]], err = number.Float64()
				case value != nil:
					p.Fields[series.Columns[i]] = value
				}
				if err != nil {
					return nil, err
				}
			}
			points = append(points, p)
		}
	}
	slices.SortStableFunc(points, func(a, b Point) int {
		return cmp.Or(cmp.Compare(a.Measurement, b.Measurement), cmp.Compare(a.Time, b.Time))
	})
	return points, nil
}

func (s *Server) request(method, path, contentType, body string) ([]byte, error) {
	request, err := http.NewRequestWithContext(context.Background(), method, s.URL+path, strings.NewReader(body))
	if err != nil {
		return nil, err
	}
	request.Header.Set("Content-Type", contentType)
	if s.Token != "" {
		request.Header.Set("Authorization", "Token "+s.Token)
	}
	response, err := s.client.Do(request)
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	responseBody, err := io.ReadAll(response.Body)
	if err == nil && response.StatusCode >= http.StatusMultipleChoices {
		err = fmt.Errorf("%s: %s", response.Status, responseBody)
	}
	return responseBody, err
}
